"""Starting the runtime, its collectives, and teardown."""

import json
import os
import socket
import statistics
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from meshwright.config import Config, DistributedConfig
from meshwright.errors import InputError, RunError
from meshwright.runtime import device as devices
from meshwright.runtime import hosts, recorder, seats
from meshwright.runtime.agreement import Card, first_difference
from meshwright.runtime.environment import Place, find_place
from meshwright.runtime.mesh import Axis, Groups, Mesh, build_mesh
from meshwright.runtime.private import (
    abort_process_groups,
    default_to_expandable_segments,
    forget_meshes,
    mend_compiled_functions,
)

Value = TypeVar("Value", int, float, list, tuple, torch.Tensor)
Over = Axis | str | dist.ProcessGroup | None
_OPS = {
    "mean": dist.ReduceOp.SUM,
    "sum": dist.ReduceOp.SUM,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
}
_NUMBER_OPS: dict[str, Any] = {"mean": statistics.fmean, "sum": sum, "max": max, "min": min}


@dataclass(frozen=True, eq=False)
class Runtime:
    """This process among the ranks. Use it as a context manager, or call `close`.

    A collective's `group` is an axis, an axis's name or a process group; by default, all ranks.
    """

    rank: int
    local_rank: int
    world_size: int
    device: torch.device
    layout: DistributedConfig
    """The `[distributed]` section, with each -1 replaced by its degree."""
    mesh: Mesh
    groups: Groups
    owns_world: bool
    host_group: dist.ProcessGroup | None = None
    """The group of all ranks for tensors on the host. It is None on one rank, or if gloo cannot connect."""
    gloo_failure: str | None = None
    """Why gloo cannot connect, if it cannot. Python values then travel through the devices."""

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of forward and backward."""
        return devices.compute_dtype(self.layout.param_dtype, self.device)

    def barrier(self, group: Over = None) -> None:
        """Wait for the ranks, and for what their devices have queued."""
        self.all_reduce(torch.zeros(1), "sum", group)

    def on_any_rank(self, flag: bool) -> bool:
        """Whether any rank passes True. The hosts agree on it without waiting for their devices."""
        return self.each_on_any_rank([flag])[0]

    def each_on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        """`on_any_rank` for several flags in one exchange."""
        if self.host_group is None:
            return list(map(any, zip(*self.all_gather_objects(flags), strict=True)))
        values = np.array(flags, bool).view(np.uint8)
        dist.all_reduce(torch.from_numpy(values), dist.ReduceOp.MAX, self.host_group)
        return values.view(bool).tolist()

    def all_reduce(
        self, value: Value, op: Literal["mean", "sum", "max", "min"] = "mean", group: Over = None
    ) -> Value:
        """Reduce a number, a list of numbers or a tensor into a new one. A mean of integers is a float."""
        if op not in _OPS:
            raise ValueError(f"op={op!r} is not a reduction; use {', '.join(_OPS)}.")
        axis = self._axis(group)
        if isinstance(value, torch.Tensor):
            result = value.detach().to(self.device, copy=True, memory_format=torch.contiguous_format)
            if result.dtype == torch.bool and op in ("sum", "mean"):
                result = result.long()
            if axis.group is not None:
                dist.all_reduce(result, _OPS[op], axis.group)
            return (result / axis.size if op == "mean" else result).to(value.device)
        # Python's own arithmetic keeps integers exact, also when one rank passes 0 and another 0.5.
        ranks, combine = self.all_gather_objects(value, axis), _NUMBER_OPS[op]
        if isinstance(value, list | tuple):
            return type(value)(combine(column) for column in zip(*ranks, strict=True))
        return combine(ranks)

    def all_gather(self, tensor: torch.Tensor, group: Over = None) -> torch.Tensor:
        """Every rank's tensor, joined on dim 0 in rank order. Lengths may differ."""
        axis, mine = self._axis(group), torch.atleast_1d(tensor.detach())
        if axis.group is None:
            return mine.clone()
        lengths = self.all_gather_objects(len(mine), axis)
        padded = mine.new_zeros((max(lengths), *mine.shape[1:]), device=self.device)
        padded[: len(mine)] = mine
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded, axis.group)
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)]).to(
            tensor.device
        )

    def all_gather_objects(self, value: Any, group: Over = None) -> list[Any]:
        """Every rank's Python value, in rank order. Among all ranks, the devices take no part."""
        axis = self._axis(group)
        values = [value] * axis.size
        if axis.group is not None:
            by_host = self.host_group is not None and axis.group is self.mesh.world.group
            dist.all_gather_object(values, value, self.host_group if by_host else axis.group)
        return values

    def require_same(self, card: Card) -> None:
        """Raise an `InputError` on all ranks if one has other values than the first."""
        if text := first_difference(self.all_gather_objects((socket.gethostname(), card))):
            raise InputError(text)

    @contextmanager
    def raise_on_all_ranks(self) -> Iterator[None]:
        """If the body raises an `InputError` or `RunError` on any rank, raise it on all of them.

        The body must not communicate after a point at which only some ranks can fail.
        """
        failure = None
        try:
            yield
        except (InputError, RunError) as error:
            failure = error
        if first := next((error for error in self.all_gather_objects(failure) if error is not None), None):
            raise failure or first

    def close(self) -> None:
        """Release the groups that this runtime made. An adopted default group stays."""
        if not dist.is_initialized():
            return
        if self.owns_world and self.groups.broken and recorder.uses_nccl():
            abort_process_groups()  # An orderly end waits for unfinished collectives, until NCCL aborts.
        else:
            self.groups.destroy()
            if self.owns_world:
                dist.destroy_process_group()
        forget_meshes()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _axis(self, group: Over) -> Axis:
        if isinstance(group, dist.ProcessGroup):
            return Axis("", group.rank(), group.size(), group)
        return group if isinstance(group, Axis) else self.mesh[group or "world"]


def alone_on_cpu() -> Runtime:
    """A runtime of this process alone, even in a job of many ranks, for work on the unsplit model."""
    layout = DistributedConfig(device="cpu").resolve(1)
    return Runtime(0, 0, 1, torch.device("cpu"), layout, Mesh(), Groups(layout.timeout_sec), owns_world=False)


def start_runtime(config: Config | DistributedConfig | None = None) -> Runtime:
    """Join the ranks that torchrun or Slurm started, adopt a process group that exists, or run alone."""
    layout = config.distributed if isinstance(config, Config) else config or DistributedConfig()
    place, adopted = find_place(), dist.is_initialized()
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if adopted else (place.rank, place.world_size)
    owns_world, timeout = world_size > 1 and not adopted, timedelta(seconds=layout.timeout_sec)
    store = _meet(place, layout, timeout) if owns_world else None
    layout = layout.resolve(world_size)
    device = devices.claim_device(layout.device, place)
    if device.type == "cuda":
        default_to_expandable_segments()
    backend = devices.choose_backend(layout.backend, device)
    mend_compiled_functions()
    if store is not None:
        _join(place, backend, timeout, store)
    groups = Groups(layout.timeout_sec)
    mesh = build_mesh(layout, device, groups)
    host_group, gloo_failure = None, None
    if mesh.world.group is not None:
        try:
            host_group = groups.keep(hosts.connect(mesh.world.group, timeout))
        except RunError as error:  # Only `fit` cannot do without it.
            gloo_failure = str(error)
            warnings.warn(f"{error} Until then, a trainer cannot save and will not start.", stacklevel=2)
    runtime = Runtime(
        rank, place.local_rank, world_size, device, layout, mesh, groups, owns_world, host_group, gloo_failure
    )
    if host_group is not None and device.type == "cuda" and "nccl" in dist.get_backend_config():
        try:
            seats.check_seats(runtime.all_gather_objects(seats.find_seat(rank, device)), warn=rank == 0)
        except InputError:
            runtime.close()
            raise
    return runtime


def _meet(place: Place, layout: DistributedConfig, timeout: timedelta) -> dist.Store:
    """Compare the ranks' layouts in the store, since ranks that differ would wait for each other's groups."""
    if place.host is None or place.port is None:
        raise InputError(f"{place.world_size} ranks need MASTER_ADDR and MASTER_PORT to find each other.")
    serves = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    patience = max(timeout, timedelta(minutes=5))  # Ranks start further apart than they step.
    store = dist.TCPStore(place.host, place.port, None, serves, patience, multi_tenant=True)
    # The store outlives a restart and a teardown, and the addresses left in it would be dialled again.
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    attempt = store.add(f"meshwright/{restart}/joins/{place.rank}", 1)
    fresh = dist.PrefixStore(f"meshwright/{restart}/{attempt}", store)
    store.delete_key(recorder.DUMP_SIGNAL)  # Or the failure before a restart would abort these ranks too.
    card = {f"distributed.{key}": value for key, value in layout.model_dump(mode="json").items()}
    card["the version of torch"] = torch.__version__
    fresh.set(f"here/{place.rank}", json.dumps([socket.gethostname(), card]))
    if place.rank == 0:
        fresh.wait(keys := [f"here/{rank}" for rank in range(place.world_size)], patience)
        fresh.set("differences", first_difference([json.loads(fresh.get(key)) for key in keys]) or "")
    fresh.wait(["differences"], patience)
    if text := fresh.get("differences").decode():
        if fresh.add("told", 1) < place.world_size and serves:  # The store must last until all have read it.
            time.sleep(2)
        raise InputError(text)
    return fresh


def _join(place: Place, backend: str, timeout: timedelta, fresh: dist.Store) -> None:
    try:
        dist.init_process_group(
            backend, store=fresh, rank=place.rank, world_size=place.world_size, timeout=timeout
        )
    except RuntimeError as error:
        if "gloo" in backend:  # The error keeps its type, by which a launcher knows a lost node.
            error.add_note(f"Gloo cannot connect rank {place.rank}. {hosts.GLOO_ADVICE}")
        raise
