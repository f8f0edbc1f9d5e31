"""A copy on the host of what this rank writes, so that training can go on during the write."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from meshwright.checkpoint.shares import cut, rows_of, share_to_write
from meshwright.runtime.device import is_accelerator
from meshwright.runtime.shards import Shard

SMALL_BYTES = 1 << 22  # A remainder up to this size is rounded up, instead of being divided again.
_ALIGNMENT = 64

Slab = tuple[int, list[tuple[int, Shard]]]
"""One block of host memory: its size in bytes, and the offset and shard of each copy in it."""


class Snapshot:
    """A snapshot keeps its memory from one save to the next, since new memory costs more than the copy.

    torch rounds each pinned allocation up to a power of two. So the copies are packed into a few slabs of
    such sizes, and a shard that does not fit is cut between two of them.
    """

    def __init__(self) -> None:
        self._slabs: list[torch.Tensor] = []

    def take(self, shards: Sequence[Shard]) -> list[Shard]:
        mine = share_to_write(shards)
        pinned = any(is_accelerator(shard.local.device) for shard in mine)
        plan = _pack(mine)
        kept = [
            slab if len(slab) == size else None for slab, (size, _) in zip(self._slabs, plan, strict=False)
        ]
        self._slabs, copies = [], []
        for size, members in plan:
            slab = kept.pop(0) if kept else None
            if slab is None:
                slab = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
            self._slabs.append(slab)
            for offset, shard in members:
                local = shard.local.detach()
                buffer = slab[offset : offset + local.nbytes].view(local.dtype).view(local.shape)
                copies.append(replace(shard, local=buffer.copy_(local, non_blocking=True)))
        if pinned:
            torch.accelerator.synchronize()
        return copies


def _pack(shards: Sequence[Shard]) -> list[Slab]:
    """Place the shards in slabs. Each slab's size is the largest power of two that the rest can fill."""
    slabs: list[Slab] = []
    left, size, used = sum(_aligned(shard.local.nbytes) for shard in shards), 0, 0
    for shard in shards:
        (rows, row_bytes), first = rows_of(shard), 0
        while first < rows:
            if not slabs or used + row_bytes > size:
                wanted = left if left <= SMALL_BYTES else 1 << (left.bit_length() - 1)
                size, used = 1 << (max(wanted, row_bytes, _ALIGNMENT) - 1).bit_length(), 0
                slabs.append((size, []))
            stop = min(first + (size - used) // row_bytes, rows) if row_bytes else rows
            slabs[-1][1].append((used, cut(shard, first, stop)))
            used += _aligned((stop - first) * row_bytes)
            left -= _aligned((rows - first) * row_bytes) - _aligned((rows - stop) * row_bytes)
            first = stop
    return slabs


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
