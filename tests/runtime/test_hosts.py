"""The ranks' agreement on the host. A backend that takes no host tensors stands in for NCCL."""

import os
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from meshwright.config import DistributedConfig
from meshwright.errors import RunError
from meshwright.launch.local import launch
from meshwright.runtime import hosts
from meshwright.runtime.session import start_runtime
from meshwright.train.trainer import Trainer
from tests.support import tiny_job

CPU = DistributedConfig(device="cpu", timeout_sec=77)


def _agree(backend):
    dist.init_process_group(backend)
    for _ in range(2):  # The second start finds the first one's keys in the store.
        with start_runtime(CPU) as runtime:
            found = (
                runtime.host_group is runtime.mesh.world.group,
                [runtime.on_any_rank(flag) for flag in (False, runtime.rank == 1, True)],
                runtime.all_gather_objects(runtime.rank),
                runtime.all_reduce(runtime.rank + 1, "sum"),
                runtime.host_group._get_backend(torch.device("cpu")).options._timeout,
            )
    dist.destroy_process_group()
    return found


@pytest.mark.parametrize(("backend", "shared"), [("gloo", True), ("cuda:gloo", False)])
def test_ranks_agree_without_the_device(backend, shared):
    expected = (shared, [False, True, True], [0, 1], 3, timedelta(seconds=77))
    assert launch(_agree, 2, backend) == [expected] * 2


def test_one_process_agrees_with_itself():
    with start_runtime(CPU) as runtime:
        assert [runtime.on_any_rank(flag) for flag in (False, True)] == [False, True]


def _start_with_a_wrong_interface(config):
    connect = hosts.connect

    def connect_as_under_nccl(*args):
        wrong = {"GLOO_SOCKET_IFNAME": "no-such"} if dist.get_rank() == 1 else {}
        with (
            mock.patch.dict(os.environ, wrong),
            mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        ):
            return connect(*args)

    with (
        warnings.catch_warnings(record=True) as warned,
        mock.patch.object(hosts, "connect", connect_as_under_nccl),
    ):
        warnings.simplefilter("always")
        runtime = start_runtime(config)
    with runtime, pytest.raises(RunError) as refused:
        agreed = runtime.on_any_rank(runtime.rank == 1)
        Trainer(config, runtime=runtime).fit()
    return str(warned[0].message), agreed, str(refused.value)


def test_without_gloo_every_rank_is_told_and_only_the_trainer_refuses(tmp_path):
    for warning, agreed, refusal in launch(_start_with_a_wrong_interface, 2, tiny_job(tmp_path)):
        assert agreed
        for message in (warning, refusal):
            assert "Gloo cannot connect rank 1" in message and "no-such" in message
            assert "GLOO_SOCKET_IFNAME" in message
