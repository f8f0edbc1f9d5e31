"""The trials of several nodes. `make test` runs those on two that wait for no timeout."""

import functools

import pytest

from tests.chaos import nodes

QUICK = {nodes.other_settings, nodes.a_node_that_joins, nodes.a_token_file_is_truncated}
CASES = [
    pytest.param(trial, count, marks=() if trial in QUICK and count == 2 else pytest.mark.slow)
    for count in (2, 3)
    for trial in nodes.TRIALS
]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield functools.cache(lambda count: nodes.undisturbed(tmp_path_factory.mktemp("undisturbed"), count))


@pytest.mark.parametrize(("trial", "count"), CASES)
def test_a_run_ends_as_the_undisturbed_one_after(trial, count, reference, tmp_path):
    nodes.try_out(trial, tmp_path, count, reference(count))
