import errno
import fcntl
import os
import shutil
import threading
import time
from contextlib import contextmanager
from dataclasses import asdict

import pytest
import torch

from meshwright.checkpoint import store, writing
from meshwright.checkpoint.background import BackgroundWriter
from meshwright.checkpoint.schema import TrainerState
from meshwright.checkpoint.store import find_checkpoint
from meshwright.config import Config
from meshwright.errors import InputError, RunError
from meshwright.launch.local import launch
from meshwright.runtime.session import start_runtime
from meshwright.runtime.shards import Shard
from meshwright.train import lock
from meshwright.train.resume import find_start
from meshwright.train.saving import Saver
from tests.support import run_command, tiny_job, train, uneven_rows, write_rows

STATE = TrainerState(0, {}, own_model=True, base=None, has_frozen=True, position=(), tokens=0, packed=None)


@contextmanager
def holding(folder, schedule="cosine", **settings):
    config = Config().replace(
        run={"dir": str(folder)},
        checkpoint=settings,
        schedule={"name": schedule},
        distributed={"device": "cpu"},
    )
    with start_runtime(config) as runtime, lock.holding_run(config, runtime):
        yield config, runtime


@contextmanager
def saver_in(folder, **settings):
    with holding(folder, **settings) as (config, runtime), BackgroundWriter(runtime) as writer:
        yield Saver(config, writer, 20, {})


def weights(value, rank=0, ranks=1):
    return [Shard("w", (3 * ranks,), (3 * rank,), torch.full((3,), float(value)))]


def run(folder, last_step, losses=None, identity=None, **settings):
    with holding(folder, **settings) as (config, runtime), BackgroundWriter(runtime) as writer:
        start, identity = find_start(config, runtime, identity or {})
        saver = Saver(config, writer, 20, identity, start.checkpoint if start and start.resumed else None)
        if start:
            start.checkpoint.release()
        for step in range(start.checkpoint.step + 1 if start else 1, last_step + 1):
            loss = (losses or {}).get(step)
            if saver.retention.due(step, eval_loss=loss):
                saver.save(step, weights(step), asdict(STATE), eval_loss=loss)
    return sorted(path.name.removeprefix("step-").lstrip("0") for path in (folder / "checkpoints").iterdir())


def test_the_newest_the_milestones_the_best_and_the_last_before_the_decay_are_kept(tmp_path):
    settings = {
        "every": 2,
        "keep": 2,
        "milestones": [3],
        "keep_every": 9,
        "keep_best": True,
        "schedule": "wsd",
    }
    losses = {1: float("nan"), 5: 3.0, 7: 2.0, 13: 2.5}
    assert run(tmp_path, 12, losses, **settings) == ["10", "12", "3", "7", "9"]
    assert run(tmp_path, 20, losses, **settings) == ["16", "18", "20", "3", "7", "9"], (
        "best outlasts a resume"
    )
    listing = run_command("checkpoints", tmp_path)[1]
    assert "eval/loss 2.0000  kept: best" in listing and "kept: before decay" in listing


def test_a_save_is_due_by_the_clock(tmp_path):
    with saver_in(tmp_path, every_minutes=60) as saver:
        assert not saver.time_is_up() and not saver.retention.due(1)
    with saver_in(tmp_path, every_minutes=1e-9) as saver:
        assert saver.retention.due(1, by_time=saver.time_is_up())


def test_training_goes_on_while_a_snapshot_is_written_and_pruning_waits_for_it(tmp_path, monkeypatch, caplog):
    run(tmp_path, 1, every=1)
    go, save_file = threading.Event(), writing.save_file
    monkeypatch.setattr(writing, "save_file", lambda *args: go.wait() and save_file(*args))
    with saver_in(tmp_path, keep=1, grace_sec=1e-9) as saver:
        saver.save(2, live := weights(2), state := {"position": [2]})
        live[0].local.zero_()
        state["position"].clear()
        saver.writer.poll()
        assert find_checkpoint(tmp_path).state["step"] == 1
        go.set()
    checkpoint = find_checkpoint(tmp_path)
    assert checkpoint.read("w").tolist() == [2, 2, 2] and checkpoint.state == {"position": [2], "step": 2}
    assert os.listdir(tmp_path / "checkpoints") == ["step-000002"]  # noqa: PTH208
    assert "longer than checkpoint.grace_sec" in caplog.text


def fail_on_rank_1(folder):
    rank, polls = int(os.environ["RANK"]), 0
    with saver_in(folder, keep=1) as saver:
        saver.save(1, weights(1, rank, 3), {})
        saver.writer.wait()
        if rank == 1:
            writing.save_file = lambda *_: os.write(os.open("/dev/full", os.O_WRONLY), b"x")
        saver.save(2, weights(2, rank, 3), {})
        try:
            while polls := polls + 1:
                saver.writer.poll()
        except RunError as error:
            return polls, str(error)
    return None


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
def test_a_failed_write_on_one_rank_is_raised_on_all_at_the_same_step(tmp_path):
    ((_, message),) = set(launch(fail_on_rank_1, 3, tmp_path))
    assert "Rank 1 could not write" in message and "No space left on device" in message
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000001"]


def test_a_damaged_checkpoint_is_set_aside_and_outlives_pruning(tmp_path):
    run(tmp_path, 4, every=2)
    (tmp_path / "checkpoints/step-000004/manifest.json").unlink()
    assert run(tmp_path, 8, every=2, keep=1) == ["4.damaged-1", "8"]


def test_a_run_with_no_intact_checkpoint_does_not_start_over(tmp_path):
    run(tmp_path, 4, every=2)
    for path in tmp_path.glob("checkpoints/*/rank-*"):
        path.unlink()
    for _ in range(2):
        with pytest.raises(InputError, match=r"is intact:\n  step-000004: rank-00000.safetensors is missing"):
            run(tmp_path, 8)


def test_a_changed_setting_is_refused_with_the_difference_unless_allowed(tmp_path):
    run(tmp_path, 2, identity={"lr": 0.1, "betas": (1, 2)}, every=2)
    changed = {"lr": 0.2, "betas": (1, 2), "new": "x"}
    with pytest.raises(InputError, match=r'settings:\n  lr: was 0.1, is 0.2\n  new: was not set, is "x"\n'):
        run(tmp_path, 4, identity=changed, every=2)
    run(tmp_path, 4, identity=changed, every=2, allow_changes=True)
    assert run(tmp_path, 6, identity=changed, every=2) == ["2", "4", "6"]


def try_to_enter(folder):
    lock.LOCK_PATIENCE_SEC = 0
    try:
        with saver_in(folder):
            return "entered"
    except InputError as error:
        return str(error)


def die_inside_with_a_forked_helper(folder):
    with saver_in(folder):
        if os.fork() == 0:
            time.sleep(300)
        os._exit(9)


def test_a_live_job_keeps_every_rank_of_another_out_and_a_dead_one_does_not(tmp_path):
    with saver_in(tmp_path):
        assert all("A live job is using" in answer for answer in launch(try_to_enter, 2, tmp_path))
    with pytest.raises(RunError, match="status 9"):
        launch(die_inside_with_a_forked_helper, 1, tmp_path)
    assert run(tmp_path, 1, every=1) == ["1"]


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_a_run_branches_from_another_on_other_data_and_a_longer_sequence(tmp_path, with_optimizer):
    train(tiny_job(tmp_path / "trunk", train={"steps": 2}, checkpoint={"every": 1}))
    trunk = find_checkpoint(tmp_path / "trunk/checkpoints/step-000001")
    branch = tiny_job(
        tmp_path / "branch",
        data={"train": write_rows(tmp_path / "other.jsonl", uneven_rows(seed=5)), "seq_len": 40},
        train={"steps": 1},
        optimizer={"lr": 0},
        checkpoint={"branch_from": str(trunk.folder), "branch_optimizer": with_optimizer},
    )
    assert [line["step"] for line in train(branch)] == [1]
    saved = find_checkpoint(tmp_path / "branch")
    assert all(
        torch.equal(saved.read(key), trunk.read(key)) for key in trunk.tensors if key.startswith("model/")
    )
    assert {saved.read(key).item() for key in saved.tensors if key.endswith("/step")} == {1 + with_optimizer}


def test_a_run_whose_checkpoints_are_gone_does_not_start_over(tmp_path):
    run(tmp_path, 4, every=2)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(InputError, match="saved step 4, but its checkpoints are gone"):
        run(tmp_path, 8)


def test_a_run_cannot_become_a_branch_and_a_branch_need_not_name_its_origin_again(tmp_path):
    trunk = str(tmp_path / "trunk")
    run(tmp_path / "trunk", 2, every=2)
    with pytest.raises(InputError, match="branch_from: was not set"):
        run(tmp_path / "trunk", 4, branch_from=trunk)
    for step, origin in ((3, trunk), (4, None), (5, trunk)):
        assert run(tmp_path / "branch", step, every=1, branch_from=origin)[-1] == str(step)


def test_after_a_skipped_step_a_regular_save_waits_and_a_milestone_does_not(tmp_path):
    with saver_in(tmp_path, every=2, milestones=[7]) as saver:
        assert [step for step in range(1, 8) if saver.retention.due(step, skipped=step in (2, 7))] == [
            3,
            4,
            6,
            7,
        ]


def start_as_if_on_two_hosts(folder):
    rank = int(os.environ["RANK"])
    if rank == 1:  # A stale listing.
        store.list_checkpoints = lambda *_, **__: []
    with holding(folder) as (config, runtime):
        step = find_start(config, runtime, {})[0].checkpoint.step
        with pytest.raises(InputError, match=r"Rank 1 on .* with other settings.*\n  lr: 1 against 0"):
            find_start(config, runtime, {"lr": rank})
    return step


def test_all_ranks_take_one_checkpoint_and_must_run_one_job(tmp_path):
    run(tmp_path, 4, every=2)
    assert launch(start_as_if_on_two_hosts, 2, tmp_path) == [4, 4]


def test_a_file_system_without_locks_only_warns(tmp_path, monkeypatch, caplog):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert run(tmp_path, 1, every=1) == ["1"]
    assert "has no locks" in caplog.text


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
def test_a_log_that_cannot_be_written_does_not_change_the_outcome(tmp_path, capsys):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/rank-0.log").symlink_to("/dev/full")
    assert len(train(tiny_job(tmp_path, train={"steps": 1}))) == 1
    assert "Logging error" not in capsys.readouterr().err


def test_another_dtype_is_another_run(tmp_path):
    job = tiny_job(tmp_path, train={"stop_at": 1})
    train(job)
    with pytest.raises(InputError, match=r"distributed\.param_dtype"):
        train(job.replace(distributed={"param_dtype": "bfloat16"}))
