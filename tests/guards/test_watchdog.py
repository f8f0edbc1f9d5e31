"""The watchdog's judgement. tests/null_gpu/test_failures.py has it beside torch's NCCL groups."""

import json
import os
import resource
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from meshwright.errors import RunError
from meshwright.guards import failures, watchdog
from meshwright.guards.watchdog import Clock, RankStatus, Watchdog
from meshwright.launch.local import launch
from meshwright.runtime import recorder

WAITS = RankStatus(0, "node", 8, "forward and backward", 30, 500, "its stack", True, True, float("inf"))
IDLE = {"waiting": False, "on_device": False}


@pytest.mark.parametrize(
    ("ranks", "report"),
    [
        ([{}, {}, IDLE], "Rank 2 on node is stuck"),
        ([{"collectives": 90}, IDLE, {}], "Rank 1 on node is stuck"),
        ([IDLE, IDLE | {"collectives": 499}, {}], "Rank 1 on node is stuck"),
        ([{}, {"collectives": 499}, {}], "Rank 1 on node is stuck"),
        ([{}, {}, {}], "Every rank has queued 500 collectives and waits for its device"),
        ([{}, {}, {"time": 0}], "Rank 2 on node does not answer"),
        ([{"time": 0}, IDLE, {}], "Rank 1 on node is stuck"),
        ([{"time": 0}, {}, {"time": 0}], "Other ranks that do not answer: 2."),
    ],
    ids=["idle", "other stage", "two idle", "behind", "device", "silent", "silent and idle", "two silent"],
)
def test_the_report_names_the_rank_that_the_others_wait_for(tmp_path, ranks, report):
    for rank, changes in enumerate(ranks):
        (tmp_path / f"{rank}.json").write_text(json.dumps(vars(replace(WAITS, rank=rank, **changes))))
    assert report in Watchdog(tmp_path, 0, len(ranks), 60, dumps="nccl-").describe_hang()


def test_the_clock_counts_late_ticks_and_leaves_out_a_suspension(monkeypatch):
    # On time; late on a slow disk; late behind a thread with the GIL; after an hour's suspension.
    wall, cpu = iter([0, 1, 9, 109, 3709]), iter([0, 0, 0, 100, 100.5])
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=wall.__next__, process_time=cpu.__next__))
    clock = Clock(longest_gap=30)
    assert [clock.lap() for _ in range(4)] == [1, 8, 100, 0.5]


def abort(record, nccl_writes):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    failures.name_flight_record(record)
    if nccl_writes:
        record.write_text("now")
    os.abort()


@pytest.mark.parametrize(
    ("nccl_writes", "kind", "message"),
    [(True, failures.PeerLost, "NCCL aborted rank 0"), (False, RunError, "Rank 0 was killed by SIGABRT")],
)
def test_an_abort_is_the_jobs_own_unless_nccl_wrote_its_record_first(tmp_path, nccl_writes, kind, message):
    (record := tmp_path / "record").write_text("from before a restart")
    os.utime(record, (time.time() - 60,) * 2)
    with pytest.raises(RunError, match=message) as raised:
        launch(abort, 1, record, nccl_writes)
    assert raised.type is kind


@pytest.mark.parametrize("variable", ["TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"])
def test_the_users_place_for_flight_records_comes_first(tmp_path, monkeypatch, variable):
    with recorder.dumping_to(tmp_path / "ours") as prefix:
        assert prefix == os.environ["TORCH_FR_DUMP_TEMP_FILE"] == str(tmp_path / "ours")
    assert "TORCH_FR_DUMP_TEMP_FILE" not in os.environ
    monkeypatch.setenv(variable, "theirs")
    with recorder.dumping_to(tmp_path / "ours") as prefix:
        assert prefix == "theirs" == os.environ.get("TORCH_FR_DUMP_TEMP_FILE", "theirs")
