from collections import Counter

import pytest

from meshwright.data.batches.order import DataOrder


@pytest.mark.parametrize("size", [1, 2, 17, 1000])
def test_each_epoch_is_a_new_permutation(size):
    picks, position = DataOrder([size], [1.0], seed=0).take((0,), 2 * size)
    first, second = ([index for _, index in half] for half in (picks[:size], picks[size:]))
    assert sorted(first) == sorted(second) == list(range(size))
    assert position == (2 * size,)
    assert size < 17 or sorted(first) != first != second


def test_the_order_depends_on_the_position_and_not_on_how_it_was_reached():
    order, position, stepwise = DataOrder([7, 100, 3], [0.5, 0.3, 0.2], seed=1), (0, 0, 0), []
    for count in (1, 13, 0, 86):
        picks, position = order.take(position, count)
        stepwise += picks
    assert (stepwise, position) == order.take((0, 0, 0), 100)
    assert Counter(source for source, _ in stepwise) == {0: 50, 1: 30, 2: 20}


def test_a_huge_source_is_shuffled_evenly_without_being_held():
    picks, _ = DataOrder([10**12], [1.0], seed=0).take((0,), 4000)
    tenths = Counter(index // 10**11 for _, index in picks)
    assert len(tenths) == 10
    assert all(320 < count < 480 for count in tenths.values())


def test_a_seed_means_the_same_order_in_every_release():
    assert [index for _, index in DataOrder([10], [1.0], seed=0).take((0,), 10)[0]] == [
        5,
        1,
        7,
        4,
        9,
        0,
        2,
        3,
        8,
        6,
    ]
