import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

from meshwright.checkpoint.background import BackgroundWriter
from meshwright.config import DistributedConfig
from meshwright.errors import InputError
from meshwright.launch.local import launch
from meshwright.runtime import device, environment
from meshwright.runtime.session import start_runtime

CPU = DistributedConfig(device="cpu")


def test_one_process_needs_no_group_and_its_axes_are_absent():
    with start_runtime(CPU) as runtime:
        assert not dist.is_initialized()
        assert (runtime.mesh.tp.rank, runtime.mesh["dp"].size, runtime.mesh.ep.group) == (0, 1, None)
        assert (runtime.all_reduce(3, "sum"), runtime.all_reduce([1.5, 2], "max")) == (3, [1.5, 2])
        assert runtime.all_gather(torch.ones(2, 3)).shape == (2, 3)
        with pytest.raises(ValueError, match="mean, sum, max, min"):
            runtime.all_reduce(1, "product")


def _collectives():
    before = environment.get_rank(), environment.get_world_size()
    for _ in range(2):  # A second start in the same process.
        with start_runtime(DistributedConfig(device="cpu", tp=2, timeout_sec=77)) as runtime:
            rank, tensor = runtime.rank, torch.tensor([float(runtime.rank)])
            found = {
                "before": before,
                "place": (runtime.mesh.dp.rank, runtime.mesh.tp.rank),
                "sum": runtime.all_reduce(2**60 + rank, "sum"),
                "mean": runtime.all_reduce(rank),
                "list": runtime.all_reduce([rank, -rank / 2], "min", "tp"),
                "tensor": runtime.all_reduce(tensor, "max", runtime.mesh.dp.group).tolist(),
                "untouched": tensor.item(),
                "gather": runtime.all_gather(torch.full((rank, 1), rank)).tolist(),
                "timeout": runtime.mesh.tp.group._get_backend(runtime.device).options._timeout,
            }
        assert not dist.is_initialized()
    return found


def test_collectives_reduce_over_the_axis_and_return_the_kind_given():
    assert launch(_collectives, 4)[2] == {
        "before": (2, 4),
        "place": (1, 0),
        "sum": 2**62 + 6,
        "mean": 1.5,
        "list": [2, -1.5],
        "tensor": [2.0],
        "untouched": 2.0,
        "gather": [[1], [2], [2], [3], [3], [3]],
        "timeout": timedelta(seconds=77),
    }


def _adopt():
    dist.init_process_group("gloo")
    with start_runtime(CPU) as runtime:
        total = runtime.all_reduce(1, "sum")
    survives = dist.is_initialized()
    dist.destroy_process_group()
    return total, survives


def test_a_group_that_exists_is_adopted_and_left_standing():
    assert launch(_adopt, 2) == [(2, True)] * 2


def _fail_on_one():
    with start_runtime(CPU) as runtime:
        try:
            with runtime.raise_on_all_ranks():
                if os.environ["RANK"] == "1":
                    raise InputError("only here")
        except InputError as error:
            return str(error)
    return None


def test_an_error_on_one_rank_is_raised_on_all():
    assert launch(_fail_on_one, 2) == ["only here"] * 2


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_nccl_on_cpu_falls_back_to_gloo_with_a_warning(backend):
    with pytest.warns(UserWarning, match="NCCL"):
        assert device.choose_backend(backend, torch.device("cpu")) == "gloo"


def test_the_backend_follows_the_device(monkeypatch):
    monkeypatch.setitem(dist.Backend.default_device_backend_map, "xla", "its-own")
    found = [device.choose_backend("auto", torch.device(kind)) for kind in ("cpu", "cuda", "xla")]
    assert found == ["gloo", "nccl", "its-own"]


def test_a_device_or_backend_that_is_not_here_is_refused():
    with pytest.raises(InputError, match="device='tpu' is not available"):
        start_runtime(DistributedConfig(device="tpu"))
    with pytest.raises(InputError, match="backend='glue'"):
        start_runtime(DistributedConfig(device="cpu", backend="glue"))


@pytest.mark.parametrize(
    ("launcher", "env", "threads"),
    [
        ("torchrun", {"SLURM_CPUS_PER_TASK": "16"}, 4),
        ("torchrun", {"OMP_NUM_THREADS": "3"}, 3),
        ("slurm", {"SLURM_CPUS_PER_TASK": "16"}, 16),
    ],
)
def test_ranks_on_gpus_share_the_cores(monkeypatch, launcher, env, threads):
    chosen = []
    monkeypatch.setattr(os, "environ", env)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(device, "device_type", lambda _: "cuda")
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    claimed = device.claim_device("cuda", environment.Place(2, 2, 4, 4, launcher=launcher))
    assert (claimed, chosen) == (torch.device("cuda", 2), [threads])


def test_srun_tasks_are_ranks_and_a_batch_script_is_not():
    batch = {
        "SLURM_PROCID": "5",
        "SLURM_NTASKS": "8",
        "SLURM_JOB_ID": "42",
        "SLURM_JOB_NODELIST": "gpu[01-03,7],x",
    }
    assert environment.find_place(batch) == environment.Place()
    place = environment.find_place(batch | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "1"})
    assert (place.rank, place.local_rank, place.world_size, place.host) == (5, 1, 8, "gpu01")
    inner = environment.find_place(batch | {"SLURM_STEP_NUM_TASKS": "8", "RANK": "9", "WORLD_SIZE": "16"})
    assert (inner.rank, inner.world_size) == (9, 16)


def gather_after_setting_up_again():
    found = []
    for _ in range(2):
        with start_runtime(DistributedConfig(device="cpu")) as runtime:
            part = DTensor.from_local(torch.ones(1), runtime.mesh.dense, [Shard(0)]).detach()
            found.append((part.device_mesh is runtime.mesh.dense, part.full_tensor().tolist()))
    return found


def test_no_mesh_outlives_its_runtime_in_dtensors_cache():
    assert launch(gather_after_setting_up_again, 2) == [[(True, [1, 1])] * 2] * 2


def _connect_with_one_late_rank(folder):
    new_group, seen = dist.new_group, []

    def late(*args, **kwargs):
        group = new_group(*args, **kwargs)
        if dist.get_rank() == 1:
            time.sleep(0.3)
            (folder / str(len(seen))).touch()
        return group

    dist.new_group = late
    with start_runtime(CPU) as runtime:
        seen.append((folder / "0").exists())
        with BackgroundWriter(runtime):
            seen.append((folder / "1").exists())
    return seen


def test_no_rank_goes_on_while_another_is_still_connecting(tmp_path):
    """One that ended then would fail the late rank with "Connection closed by peer"."""
    assert launch(_connect_with_one_late_rank, 2, tmp_path) == [[True, True]] * 2
