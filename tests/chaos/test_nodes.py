"""The trials of several nodes. `make test` runs those on two that wait for no timeout."""

import contextlib
import functools

import pytest

from tests.chaos import nodes
from tests.chaos.runs import assert_same_end, wait_until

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


@pytest.mark.slow
def test_a_node_that_the_layout_does_not_fit_waits_as_a_spare(reference, tmp_path):
    with contextlib.closing(nodes.Cluster(tmp_path, 4)) as cluster:
        cluster.config = cluster.config.replace(distributed={"tp": 2})
        training, spare = cluster.hold(2, least=2), cluster.start(least=2)
        wait_until(lambda: "waits as a spare" in nodes.printed(spare))
        cluster.release()
        cluster.end([*training, spare])
    assert_same_end(cluster.config.run.dir, reference(2), nodes.ROUNDING)
