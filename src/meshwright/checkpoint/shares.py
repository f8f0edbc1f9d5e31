"""Dividing the writing among the ranks that hold copies of a shard, without any communication."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from meshwright.runtime.shards import Copies, Shard


def share_to_write(shards: Sequence[Shard]) -> list[Shard]:
    """The parts of `shards` that this rank writes, as shards that it alone owns."""
    mine, shared = [], defaultdict(list)
    for shard in shards:
        if shard.copies is not None and shard.copies.count > 1 and shard.local.numel() > 1:
            shared[shard.copies].append(shard)
        elif shard.owner:
            mine.append(shard)
    for copies, members in shared.items():
        mine += _even_share(members, copies)
    return mine


def _even_share(shards: list[Shard], copies: Copies) -> Iterator[Shard]:
    """Lay the shards end to end, and take the rows that begin in this copy's range of the bytes.

    Each further copy adds one box to the manifest at most. Cutting every shard would multiply the boxes.
    """
    total = sum(shard.local.nbytes for shard in shards)
    low, high = (total * index // copies.count for index in (copies.index, copies.index + 1))
    offset = 0
    for shard in sorted(shards, key=lambda shard: shard.name):
        rows, row_bytes = rows_of(shard)
        first, stop = (min(max(-((offset - edge) // row_bytes), 0), rows) for edge in (low, high))
        offset += shard.local.nbytes
        # The owner lists even a shard of which it writes nothing, so that the commit notices if nobody does.
        if first < stop or shard.owner:
            yield replace(cut(shard, first, stop), owner=True, copies=None)


def rows_of(shard: Shard) -> tuple[int, int]:
    """A shard's number of rows, and the bytes in one. Rows lie along the first dim that is longer than 1."""
    rows = next((size for size in shard.local.shape if size > 1), 1)
    return rows, shard.local.nbytes // rows


def cut(shard: Shard, first: int, stop: int) -> Shard:
    """The rows from `first` up to `stop`, as a view."""
    if stop - first == rows_of(shard)[0]:
        return shard
    dim = next(dim for dim, size in enumerate(shard.local.shape) if size > 1)
    start = tuple(place + first if index == dim else place for index, place in enumerate(shard.start))
    return replace(shard, start=start, local=shard.local.detach().narrow(dim, first, stop - first))
