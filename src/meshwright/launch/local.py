"""Starting ranks on this machine through torch elastic."""

import multiprocessing
import uuid
from collections.abc import Callable
from typing import Any

from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from meshwright.errors import InputError, RunError

_PRELOAD = ["torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining"]


def launch(function: Callable[..., Any], nproc: int, *args: Any, device: str = "cpu") -> list[Any]:
    """Call `function(*args)` on `nproc` new ranks, and return what each returned, in rank order."""
    multiprocessing.set_forkserver_preload(_PRELOAD)
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=nproc,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="localhost:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        start_method="forkserver" if device == "cpu" else "spawn",
    )
    by_rank = elastic_launch(config, _call)(function, args)
    results = [by_rank[rank] for rank in range(nproc)]
    for result in results:
        if isinstance(result, InputError | RunError):
            raise result
    return results


def _call(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    try:
        return function(*args)
    except (InputError, RunError) as error:
        return error
