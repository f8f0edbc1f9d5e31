"""What becomes of a job when NCCL behaves as it does: collectives return at once, the host blocks at its next
read, and an error ends the process from a thread of torch's."""

import ctypes
import os
import re
import resource
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from meshwright.config import DistributedConfig
from meshwright.errors import InputError, RunError
from meshwright.guards.failures import PeerLost
from meshwright.guards.guard import Guard
from meshwright.runtime.session import start_runtime
from meshwright.tasks.language import LanguageTask
from meshwright.train.trainer import Trainer
from tests.chaos.runs import Launcher, newest_step, wait_until
from tests.null_gpu import control
from tests.null_gpu.support import SPARSE, cpu_job, history, on_gpu, on_ranks


def gpu_job(folder, *arch, **layout):
    return on_gpu(cpu_job(folder, *arch, train={"eval_every": 0}, checkpoint={"every": 1}), folder, **layout)


def dawdle():
    time.sleep(600)


class LoseTheFirstNode(LanguageTask):
    def __init__(self, config, launcher):
        super().__init__()
        self.job, self.launcher = config, launcher

    def before_batch(self, batch, context):
        if context.runtime.world_size == 2 and context.step == 2:
            wait_until(lambda: newest_step(self.job))
            if context.runtime.rank == 0:
                os.kill(self.launcher, signal.SIGKILL)
                dawdle()
            control.stall(peer_is_dead=True)


def fit_as_a_node(_, notes, launcher, config):
    if os.environ["WORLD_SIZE"] == "1" and not newest_step(config):
        dawdle()  # Until the other node joins.
    with Trainer(config, task=LoseTheFirstNode(config, launcher)) as trainer:
        trainer.fit()
    return 0


def test_an_elastic_job_loses_a_node_and_finishes_the_same_run(tmp_path, monkeypatch):
    config, nodes = gpu_job(tmp_path / "run"), []
    for gpu in "01":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpu)
        nodes.append(Launcher(config, function=fit_as_a_node, nproc=1, nnodes="1:2"))
    try:
        lost, left = sorted((node.finish() for node in nodes), key=lambda outcome: outcome.status)
    finally:
        for node in nodes:
            node.process.kill()
    assert (lost.status, left.status) == (-signal.SIGKILL, 0), left.output
    assert re.search("Rank 1 lost contact.*\nContinuing from the last checkpoint", left.output), left.output
    assert "This rank was at" in (tmp_path / "run/logs/rank-1.log").read_text(), "The watchdog ended it."
    assert "sees only its own GPU" in lost.output
    with Trainer(reference := cpu_job(tmp_path / "cpu"), task=LanguageTask()) as trainer:
        trainer.fit()
    expected = [line["loss"] for line in history(reference)]
    assert [line["loss"] for line in history(config)] == pytest.approx(expected, rel=1e-2)


class HangOnRank1(LanguageTask):
    def before_batch(self, batch, context):
        if context.step == 2:
            dawdle() if context.runtime.rank == 1 else control.stall()


def fit_until_a_hang(config):
    with Trainer(config, task=HangOnRank1()) as trainer:
        trainer.fit()


def test_a_hang_names_the_rank_that_the_others_wait_for_and_leaves_each_ranks_flight_record(tmp_path):
    with pytest.raises(RunError, match=r"(?s)Rank 1 on \S+ is stuck at step 2.*in dawdle") as hang:
        on_ranks(fit_until_a_hang, 2, gpu_job(tmp_path, SPARSE, ep=2, timeout_sec=15))
    folder, prefix = re.search(r"torchfrtrace (\S+) --prefix (\S+)", str(hang.value)).groups()
    assert Path(folder) == tmp_path / "logs"
    assert all(b"nccl:all_to_all" in Path(folder, f"{prefix}{rank}").read_bytes() for rank in range(2))


@contextmanager
def in_a_step(config):
    """A rank under guard, whose NCCL has connected. Yields the rank, and a way to queue a collective."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with start_runtime(config) as runtime, Guard(config, runtime) as guard:
        runtime.barrier()
        guard.phase(8, "forward and backward")
        tensor = torch.ones(1, device=runtime.device)
        yield runtime.rank, lambda: dist.all_reduce(tensor, group=runtime.mesh.world.group)


def time_out_in_set_up(config):
    with start_runtime(config) as runtime, Guard(config, runtime):
        runtime.barrier()
        dawdle() if runtime.rank == 1 else control.stall()
        runtime.barrier()


def test_a_timeout_that_only_nccl_notices_is_reported_before_it_aborts(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", str(tmp_path / "mine-"))
    with pytest.raises(RunError, match=r"(?s)Rank 1 on \S+ is stuck at step 0.*in dawdle.*--prefix mine-"):
        on_ranks(time_out_in_set_up, 2, gpu_job(tmp_path, timeout_sec=5))
    assert (tmp_path / "mine-0").exists() and not list(tmp_path.glob("logs/nccl-*"))


def lose_a_peer_with_the_gil_held(_, notes, launcher, config):
    with in_a_step(config) as (_, queue):
        if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
            store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
            return int(store.check(["exception_dump"]))  # While it is set, torch aborts each rank in time.
        control.stall(peer_is_dead=True)
        queue()
        ctypes.PyDLL(None).sleep(600)  # As a launch by Inductor does when the device's queue is full.
    return 1


def test_nccls_own_abort_is_a_lost_peer_and_does_not_reach_the_restarted_ranks(tmp_path, monkeypatch):
    # Without the GIL, torch's own watchdog sticks too, and its monitor ends the rank.
    monkeypatch.setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "1000")
    monkeypatch.setenv("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", "5")
    config = gpu_job(tmp_path)
    outcome = Launcher(config, function=lose_a_peer_with_the_gil_held, nproc=2, max_restarts=1).finish(120)
    assert outcome.status == 0 and "NCCL aborted rank" in outcome.output, outcome.output


def fail_an_assert_on_the_device(config):
    with in_a_step(config) as (rank, queue):
        control.stall()
        queue()
        if rank == 1:
            control.fail_an_assert()
        dawdle()


def test_a_device_side_assert_is_the_jobs_own_failure(tmp_path):
    with pytest.raises(RunError, match="Rank 1 was killed by SIGABRT") as failure:
        on_ranks(fail_an_assert_on_the_device, 2, gpu_job(tmp_path))
    assert not isinstance(failure.value, PeerLost)


def raise_with_a_collective_unfinished(config):
    with in_a_step(config) as (rank, queue):
        control.stall()
        queue()
        if rank == 1:
            raise KeyError("the cause")
        dawdle()


def test_a_rank_that_raises_does_not_wait_for_its_unfinished_collectives(tmp_path):
    with pytest.raises(RunError, match=r"(?s)Rank 1 failed:\nTraceback.*KeyError: 'the cause'"):
        on_ranks(raise_with_a_collective_unfinished, 2, gpu_job(tmp_path))


def start_badly(config):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError) as shared:
        patch.setenv("LOCAL_RANK", "0")
        start_runtime(DistributedConfig(device="cuda"))
    if os.environ["RANK"] == "1":
        os.environ["GLOO_SOCKET_IFNAME"] = "no-such"
    with pytest.warns(UserWarning, match="GLOO_SOCKET_IFNAME"):
        runtime = start_runtime(config)
    with runtime, pytest.raises(RunError) as no_gloo:
        total = runtime.all_reduce(runtime.rank + 1, "sum")
        Trainer(config, runtime=runtime).fit()
    return str(shared.value), total, str(no_gloo.value)


def test_two_ranks_on_one_gpu_and_a_gloo_that_cannot_connect_are_refused_at_the_start(tmp_path):
    for shared, total, no_gloo in on_ranks(start_badly, 2, gpu_job(tmp_path)):
        assert re.match(r"Ranks 0 and 1 on \S+ have the same GPU", shared)
        assert total == 3 and "Gloo cannot connect rank 1" in no_gloo
