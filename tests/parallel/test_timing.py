"""A run with experts must not depend on which rank is ahead, or on what fresh memory holds.

Collectives here start early and are awaited late, and ranks or experts may get no rows. A result that is
read too soon, or a buffer that nothing wrote, would fail the other tests only now and then.
"""

import contextlib
import gc
import os
import random
import signal
import time

import pytest
import torch

from meshwright.launch.local import launch
from meshwright.tools.verify import run as verify
from tests.parallel.test_layouts import SCHEDULES, named
from tests.support import SPARSE, slow_but, tiny_job, uneven_rows, write_rows

STEPS = 2
ROUNDS = int(os.environ.get("MESHWRIGHT_TEST_ROUNDS", "2"))
LAYOUTS = [
    {"ep": 2, "dp_shard": 2},
    {"ep": 2, "dp_shard": 4},
    {"ep": 2, "dp_shard": 2, "dp_replicate": 2},
    {"ep": 2, "dp_shard": 2, "tp": 2},
    {"ep": 4, "dp_shard": 2, "cp": 2},
    {"ep": 2, "dp_shard": 1, "tp": 2, "pp": 2},
    *({"ep": 2, "dp_shard": 2, "pp": 2, "pp_schedule": schedule} for schedule in SCHEDULES),
]


@contextlib.contextmanager
def disturbed(seed):
    """This rank stalls at random moments, and torch fills each new tensor with NaN."""
    draw = random.Random(seed)

    def stall(*_):
        time.sleep(draw.uniform(0, 0.02))
        signal.setitimer(signal.ITIMER_VIRTUAL, draw.uniform(0.001, 0.02))

    signal.signal(signal.SIGVTALRM, stall)
    torch.use_deterministic_algorithms(True)
    stall()
    try:
        yield
    finally:
        signal.signal(signal.SIGVTALRM, signal.SIG_IGN)
        torch.use_deterministic_algorithms(False)


def calm_and_disturbed(config, folder):
    traces = [verify.trace_job(config, folder, STEPS, True)]
    for number in range(ROUNDS):
        gc.collect()  # Cycles keep the last round's groups alive.
        with disturbed(f"{number} {os.environ['RANK']}"):
            traces.append(verify.trace_job(config, folder, STEPS, False))
    return traces


def assert_unmoved(folder, layout, **sections):
    ranks = layout["dp_shard"] * 2 ** len(layout.keys() & {"dp_replicate", "tp", "cp", "pp"})
    config = verify.prepare(tiny_job(arch=SPARSE, distributed=layout, **sections), ranks)
    calm, *others = launch(calm_and_disturbed, ranks, config, folder)[0]
    for trace in others:
        assert (trace.losses, trace.norms, trace.loads) == (calm.losses, calm.norms, calm.loads)
        assert {difference.error for difference in trace.gradients.values()} == {0}


@pytest.mark.parametrize("layout", slow_but(LAYOUTS, LAYOUTS[0]), ids=named)
def test_stalls_and_dirty_memory_change_no_bit(tmp_path, layout):
    recompute = ["none", "selective", "full"][LAYOUTS.index(layout) % 3]
    assert_unmoved(tmp_path, layout, train={"recompute": recompute})


@pytest.mark.parametrize("layout", slow_but(LAYOUTS[:6], LAYOUTS[0]), ids=named)
def test_nor_when_most_ranks_and_experts_get_no_token(tmp_path, layout):
    rows = [{"input_ids": row["input_ids"][:2]} for row in uneven_rows(5)]
    data = {"train": write_rows(tmp_path / "rows.jsonl", rows), "pack": False}
    assert_unmoved(tmp_path, layout, data=data, train={"global_batch_size": 1})
