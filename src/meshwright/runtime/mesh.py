"""The mesh: two views of the same ranks, and a process group for each axis.

dense view    pp × dp_replicate × dp_shard × cp × tp
expert view   pp × edp_replicate × edp_shard × ep
"""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshwright.config import DistributedConfig


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one only along one axis. An unused axis has size 1 and no group."""

    name: str = ""
    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None


@dataclass(frozen=True)
class Mesh:
    """This rank's axes. The default is one process."""

    world: Axis = Axis("world")
    pp: Axis = Axis("pp")
    dp_replicate: Axis = Axis("dp_replicate")
    dp_shard: Axis = Axis("dp_shard")
    cp: Axis = Axis("cp")
    tp: Axis = Axis("tp")
    dp: Axis = Axis("dp")
    """dp_replicate × dp_shard: ranks that read different sequences."""
    fsdp: Axis = Axis("fsdp")
    """dp_shard × cp: ranks that shard a weight."""
    sequence: Axis = Axis("sequence")
    """cp × tp: ranks that share the work on one sequence."""
    stage: Axis = Axis("stage")
    """All but pp: ranks that hold the same stages."""
    ep: Axis = Axis("ep")
    edp_shard: Axis = Axis("edp_shard")
    edp_replicate: Axis = Axis("edp_replicate")
    dense: DeviceMesh | None = None
    """What FSDP gets for dense weights: `fsdp`, after `dp_replicate` if there is one. None on one rank."""
    experts: DeviceMesh | None = None
    """The same for experts: `edp_shard`, after `edp_replicate`."""

    def __getitem__(self, name: str) -> Axis:
        axes = {key: value for key, value in vars(self).items() if isinstance(value, Axis)}
        if name not in axes:
            raise KeyError(f"The mesh has no axis {name!r}; it has {', '.join(axes)}.")
        return axes[name]


class Groups:
    """Makes each distinct process group once, with the job's timeout, which torch does not pass on."""

    def __init__(self, timeout_sec: float) -> None:
        self._timeout = timedelta(seconds=timeout_sec)
        self._made: dict[tuple[int, ...], dist.ProcessGroup] = {}
        self._kept: list[dist.ProcessGroup] = []
        self.broken = False
        """Whether this rank has failed in a run, after which the others may never join its collectives."""

    def mine(self, partition: list[list[int]]) -> dist.ProcessGroup | None:
        """Return the group that this rank is in. Every rank passes the same `partition` of the ranks."""
        found = None
        for ranks in map(tuple, partition):
            if ranks not in self._made:
                self._made[ranks] = dist.new_group(list(ranks), timeout=self._timeout)
            if dist.get_rank() in ranks:
                found = self._made[ranks]
        return found

    def keep(self, group: dist.ProcessGroup) -> dist.ProcessGroup:
        """Destroy a group that was made elsewhere along with these."""
        if group not in self._made.values():
            self._kept.append(group)
        return group

    def destroy(self) -> None:
        for group in (*self._kept, *self._made.values()):
            dist.destroy_process_group(group)
        self._kept.clear()
        self._made.clear()


def build_mesh(layout: DistributedConfig, device: torch.device, groups: Groups) -> Mesh:
    """Make the process groups of a resolved `layout`. A collective call."""
    if layout.world_size == 1:
        return Mesh()
    rank = dist.get_rank()
    ranks = np.arange(layout.world_size)
    dense = ranks.reshape(layout.pp, layout.dp_replicate, layout.dp_shard, layout.cp, layout.tp)
    sparse = ranks.reshape(layout.pp, -1, layout.edp_shard, layout.ep)
    spans = {
        "world": (dense, (0, 1, 2, 3, 4)),
        "pp": (dense, (0,)),
        "dp_replicate": (dense, (1,)),
        "dp_shard": (dense, (2,)),
        "cp": (dense, (3,)),
        "tp": (dense, (4,)),
        "dp": (dense, (1, 2)),
        "fsdp": (dense, (2, 3)),
        "sequence": (dense, (3, 4)),
        "stage": (dense, (1, 2, 3, 4)),
        "edp_replicate": (sparse, (1,)),
        "edp_shard": (sparse, (2,)),
        "ep": (sparse, (3,)),
    }

    def rows(view: np.ndarray, dims: tuple[int, ...]) -> list[list[int]]:
        size = int(np.prod([view.shape[dim] for dim in dims]))
        return np.moveaxis(view, dims, range(-len(dims), 0)).reshape(-1, size).tolist()

    def my_row(view: np.ndarray, dims: tuple[int, ...]) -> list[int]:
        return next(row for row in rows(view, dims) if rank in row)

    def axis(name: str) -> Axis:
        row = my_row(*spans[name])
        return Axis(
            name, row.index(rank), len(row), groups.mine(rows(*spans[name])) if len(row) > 1 else None
        )

    def fsdp_mesh(replicate: str, shard: str) -> DeviceMesh | None:
        grid = torch.tensor(my_row(spans[shard][0], spans[replicate][1] + spans[shard][1]))
        if len(grid) == 1:
            return None
        names = (shard,) if axes[replicate].size == 1 else (replicate, shard)
        members = [group for name in names if (group := groups.mine(rows(*spans[name]))) is not None]
        grid = grid.view([axes[name].size for name in names])
        return DeviceMesh.from_group(members, device.type, grid, mesh_dim_names=names)

    axes = {name: axis(name) for name in spans}
    mesh = Mesh(
        **axes, dense=fsdp_mesh("dp_replicate", "fsdp"), experts=fsdp_mesh("edp_replicate", "edp_shard")
    )
    if "cpu:gloo" in dist.get_backend_config():
        # Gloo's `new_group` can return while a peer is still connecting. It fails if this rank then ends.
        dist.barrier(mesh.world.group)
    return mesh
