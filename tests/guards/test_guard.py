import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
import torch

from meshwright.checkpoint.folders import list_checkpoints
from meshwright.checkpoint.store import find_checkpoint
from meshwright.config import Config
from meshwright.data.batches.datasets import Data
from meshwright.errors import RunError
from meshwright.guards.failures import Failure
from meshwright.guards.guard import MAX_SKIPPED_STEPS, Guard
from meshwright.launch.local import launch
from meshwright.observe.callbacks import Callback
from meshwright.runtime.session import start_runtime
from meshwright.tasks.language import LanguageTask
from meshwright.tasks.task import Task
from meshwright.train.trainer import Trainer
from tests.support import tiny_job


@contextmanager
def guarded(folder, timeout=120):
    config = Config().replace(run={"dir": str(folder)}, distributed={"device": "cpu", "timeout_sec": timeout})
    with start_runtime(config) as runtime, Guard(config, runtime) as guard:
        guard.phase(7, "data")
        yield guard, runtime


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_asks_for_a_stop_and_the_handlers_are_put_back(tmp_path, number):
    before = signal.getsignal(number), signal.pthread_sigmask(signal.SIG_BLOCK, ())
    with guarded(tmp_path) as (guard, _):
        assert not guard.stop_requested
        signal.raise_signal(number)
        assert guard.stop_requested
    assert (signal.getsignal(number), signal.pthread_sigmask(signal.SIG_BLOCK, ())) == before


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    with guarded(tmp_path):
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_a_helper_process_survives_slurms_warning(tmp_path):
    with (
        guarded(tmp_path),
        subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as helper,
    ):
        helper.send_signal(signal.SIGUSR1)
        helper.communicate(b"\n")
    assert helper.returncode == 0


def test_a_guard_works_outside_the_main_thread(tmp_path):
    def ask():
        with guarded(tmp_path) as (guard, _):
            return guard.stop_requested

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(ask).result() is False


@pytest.mark.parametrize(("left", "stops"), [("2:59", True), ("1-00:00:00", False), ("UNLIMITED", False)])
def test_a_run_stops_ahead_of_the_time_limit_that_squeue_gives(tmp_path, monkeypatch, left, stops):
    (tmp_path / "squeue").write_text(f"#!/bin/sh\necho {left}\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    with guarded(tmp_path) as (guard, _):
        assert guard.stop_requested == stops
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + (9000 if stops else 100)))
    with guarded(tmp_path) as (guard, _):
        assert guard.stop_requested != stops, "the environment comes first"


def test_only_skipped_steps_in_a_row_stop_the_run(tmp_path):
    with guarded(tmp_path) as (guard, _):
        for step in range(1, 3 * MAX_SKIPPED_STEPS):
            guard.check_step(step, applied=step % MAX_SKIPPED_STEPS == 0)
        with pytest.raises(RunError, match="not finite in 5 steps in a row, up to step 15"):
            guard.check_step(15, applied=False)


def test_running_out_of_memory_names_the_settings_that_would_help(tmp_path):
    message = r"(?s)out of memory at step 7, in data.*micro_batch_size from 4.*recompute.*dp_shard"
    with pytest.raises(RunError, match=message), guarded(tmp_path):
        torch.empty(2**60, dtype=torch.uint8)


def dawdle():
    time.sleep(600)


def hang_on_last_rank(folder):
    with guarded(folder, timeout=5) as (guard, runtime):
        guard.phase(8, "forward and backward")
        if runtime.rank == runtime.world_size - 1:
            dawdle()
        runtime.barrier()


@pytest.mark.parametrize("nproc", [1, 3])
def test_a_hang_ends_with_the_stuck_rank_its_step_its_phase_and_its_stack(tmp_path, nproc):
    message = rf"(?s)Rank {nproc - 1} on \S+ is stuck at step 8, in forward and backward:.*in dawdle"
    with pytest.raises(RunError, match=message):
        launch(hang_on_last_rank, nproc, tmp_path)


def hang_while_the_others_wait_elsewhere(folder):
    with guarded(folder, timeout=3) as (guard, runtime):
        guard.phase(8, "forward and backward")
        if runtime.rank == 1:
            dawdle()
        # As under NCCL, the collective returns at once, and the host stands still in a line of its own.
        torch.distributed.all_reduce(torch.ones(1), group=runtime.mesh.world.group, async_op=True)
        time.sleep(600)


def test_a_rank_with_an_unfinished_collective_is_not_blamed_wherever_it_waits(tmp_path):
    with pytest.raises(RunError, match=r"(?s)Rank 1 on \S+ is stuck at step 8.*in dawdle"):
        launch(hang_while_the_others_wait_elsewhere, 2, tmp_path)


def work_for_long(folder):
    with guarded(folder, timeout=1):
        end = time.monotonic() + 2
        while time.monotonic() < end:
            torch.ones(200, 200).sin()
            torch.ones(200, 200).cos()
    return "done"


def test_a_long_phase_that_keeps_working_is_no_hang(tmp_path):
    assert launch(work_for_long, 1, tmp_path) == ["done"]


def fail_on_rank_1_and_tell(folder):
    try:
        with guarded(folder) as (_, runtime):
            runtime.barrier()
            if runtime.rank == 1:
                raise KeyError("the cause")
            runtime.barrier()
    except (KeyError, RunError) as error:
        assert not Failure.of(error, 0).may_be_node  # Or the other nodes would wait for it to come back.
        return str(error)
    return None


def test_the_other_ranks_name_the_first_failure(tmp_path):
    seen = launch(fail_on_rank_1_and_tell, 2, tmp_path)
    assert seen == ["Rank 1 failed at step 7, in data: KeyError: 'the cause'", "'the cause'"]


class Fragile(Task):
    def loss(self, outputs, batch, context):
        return outputs.square().mean(-1)


def fit_samples(folder, samples, steps, workers=0, callbacks=(), model=None):
    config = {
        "run": {"dir": str(folder)},
        "data": {"shuffle": False},
        "train": {"steps": steps, "global_batch_size": 2},
        "checkpoint": {"every": 1, "keep": 20},
        "distributed": {"device": "cpu"},
    }
    data = Data(list(torch.tensor(samples)[:, None].expand(-1, 4)), workers=workers)
    with Trainer(
        config, model=model or torch.nn.Linear(4, 4), task=Fragile(), data=data, callbacks=callbacks
    ) as trainer:
        return trainer.fit().status


def test_a_bad_sample_on_one_rank_skips_the_step_on_all_and_many_stop_the_run_unsaved(tmp_path):
    nan = float("nan")
    with pytest.raises(RunError, match="5 steps in a row, up to step 8"):
        launch(fit_samples, 2, tmp_path, [1.0, 2.0, 3.0, nan, 5.0, 6.0] + [7.0, nan] * 7, 10)
    assert [step for step, _ in list_checkpoints(tmp_path)] == [1, 3]
    assert "Step 2 is skipped: the gradient is not finite" in (tmp_path / "logs/rank-0.log").read_text()
    saved = find_checkpoint(tmp_path)
    assert all(saved.read(key).isfinite().all() for key in saved.tensors if not key.startswith("task/"))


class Preempt(Callback):
    def on_step(self, trainer, metrics):
        if trainer.step == 2:
            (worker,) = psutil.Process().children()
            for number in (signal.SIGUSR1, signal.SIGTERM):  # From another process, as Slurm's are.
                subprocess.run(["sh", "-c", f"kill -{int(number)} {worker.pid}"], check=True)
        if trainer.step == 8:  # Further than the worker had read ahead.
            signal.raise_signal(signal.SIGTERM)


def test_the_workers_that_load_data_survive_a_preemption(tmp_path):
    assert launch(fit_samples, 1, tmp_path, [1.0] * 40, 20, 1, [Preempt()]) == ["preempted"]


def test_a_skipped_step_leaves_no_trace_in_running_statistics(tmp_path):
    fit_samples(tmp_path, [1.0, 2.0, 3.0, float("nan"), 1.0, 2.0], 3, model=torch.nn.BatchNorm1d(4))
    saved = find_checkpoint(tmp_path)
    assert saved.read("model/running_mean").tolist() == pytest.approx([1.5 * (1 - 0.9**2)] * 4)


class SignalInEvaluation(LanguageTask):
    batches = 0

    def before_batch(self, batch, context):
        self.batches += context.mode == "evaluate"
        if self.batches and context.runtime.rank == 1:
            signal.raise_signal(signal.SIGTERM)


def fit_until_evaluation(config):
    with Trainer(config, task=(task := SignalInEvaluation())) as trainer:
        result = trainer.fit()
    return result.status, result.step, task.batches, "eval/loss" in result.metrics


def test_a_signal_does_not_wait_for_an_evaluation(tmp_path):
    config = tiny_job(tmp_path, train={"eval_every": 2, "global_batch_size": 2})
    assert launch(fit_until_evaluation, 2, config) == [("preempted", 2, 1, False)] * 2
    assert find_checkpoint(tmp_path).state["step"] == 2
