"""Growing a source's tables over the vocabulary. New rows start from the mean of the old."""

import functools

import torch

from meshwright.runtime.shards import Box
from meshwright.weights.lazy import LazyTensor

_ROWS = 4096


def grown(table: LazyTensor, rows: int, new: range) -> LazyTensor:
    """The table with this many `rows`. Those in `new` are replaced, also where the source had padding."""
    rest = table.shape[1:]

    @functools.cache
    def mean() -> torch.Tensor:
        parts = (table.narrow(0, top, min(_ROWS, new.start - top)) for top in range(0, new.start, _ROWS))
        return torch.stack([part.whole().sum(0, dtype=torch.float64) for part in parts]).sum(0) / new.start

    def read(box: Box) -> torch.Tensor:
        values, ids = torch.empty(box.size, dtype=table.dtype), torch.arange(box.size[0]) + box.start[0]
        if old := box.overlap(Box.whole(table.shape)):
            values[old.within(box).slices] = table.read(old)
        is_new = ((ids >= new.start) & (ids < new.stop)) | (ids >= table.shape[0])
        if is_new.any():
            values[is_new] = mean()[box.slices[1:]].to(table.dtype)
        return values

    return LazyTensor((rows, *rest), table.dtype, read)
