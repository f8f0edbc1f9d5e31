import warnings

import pytest

from meshwright.errors import InputError
from meshwright.runtime.seats import Seat, check_seats


def seated(*places):
    return [Seat(rank, *place) for rank, place in enumerate(places)]


def test_two_ranks_on_one_gpu_are_refused():
    with pytest.raises(InputError, match=r"Ranks 0 and 2 on a have the same GPU \(x\)"):
        check_seats(seated(("a", "x", 2), ("a", "y", 2), ("a", "x", 2)), warn=False)


@pytest.mark.parametrize(
    ("places", "warns"),
    [
        ([("a", "x", 1), ("a", "y", 1)], True),
        ([("a", "x", 2), ("a", "y", 2)], False),
        ([("a", "x", 1), ("b", "x", 1)], False),
    ],
)
def test_ranks_on_one_host_that_see_one_gpu_each_are_warned_of(places, warns):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        check_seats(seated(*places), warn=True)
    assert ["peer-to-peer" in str(warning.message) for warning in warned] == [True] * warns
