"""Placing rows that may not be split into sequences. The result is an index, cached beside the tokens."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from meshwright.config.data import DataConfig
from meshwright.data.corpus.cache import ArrayWriter, EntryInfo
from meshwright.data.corpus.store import Store
from meshwright.data.read.rows import IGNORE
from meshwright.errors import InputError

BLOCK_SEGMENTS = 1 << 16

# A row, or a part of one, in a sequence: its first token, its length, its number of targets, and its first
# label, which is -1 if the tokens are their own labels.
Segment = tuple[int, int, int, int]


@dataclass(frozen=True)
class Extent:
    """A range of a store's tokens. It starts and stops between rows, except in plain text."""

    store: Store
    start: int
    stop: int

    @property
    def rows(self) -> range:
        starts = self.store.token_starts
        return range(int(starts.searchsorted(self.start, "right")) - 1, int(starts.searchsorted(self.stop)))


def write_index(folder: Path, extent: Extent, config: DataConfig) -> EntryInfo:
    counts = Counter(documents=0, tokens=0, supervised_tokens=0, truncated=0, dropped=0)
    written = 0
    with (
        closing(ArrayWriter(folder, ("segments", "sequence_starts"), {})) as writer,
        # The labels are read and not mapped, because a pass through a map counts them all as memory in use.
        (extent.store.folder / "labels.bin").open("rb") as labels,
    ):
        writer.append("sequence_starts", [0])
        segments = _segments(extent, labels, config, counts)
        while block := list(itertools.islice(segments, BLOCK_SEGMENTS)):
            lengths = [segment[1] for segment in block]
            groups = best_fit(lengths, config.seq_len) if config.pack else [[i] for i in range(len(block))]
            writer.append("segments", np.ravel([block[index] for group in groups for index in group]))
            writer.append("sequence_starts", written + np.cumsum([len(group) for group in groups]))
            written += len(block)
        writer.sync()
    return {"counts": dict(counts)}


def _segments(
    extent: Extent, labels: BinaryIO, config: DataConfig, counts: Counter[str]
) -> Iterator[Segment]:
    store, seq_len = extent.store, config.seq_len
    for row in extent.rows:
        start, stop = store.token_starts[row : row + 2].tolist()
        start, stop = max(start, extent.start), min(stop, extent.stop)
        first_label, last_label = store.label_starts[row : row + 2].tolist()
        labelled = last_label > first_label
        overlong = stop - start > seq_len and (labelled or not (config.pack or config.overlong == "split"))
        if overlong and config.overlong == "refuse":
            raise InputError(
                f"{store.origin(row)}: {stop - start:,} tokens do not fit data.seq_len={seq_len}; "
                'raise it, or set data.overlong to "truncate" or "drop".'
            )
        length = seq_len if overlong else stop - start
        supervised = length - 1
        if labelled:
            labels.seek(4 * (first_label + 1))
            supervised = int(np.count_nonzero(np.frombuffer(labels.read(4 * (length - 1)), "<i4") != IGNORE))
        if overlong and (config.overlong == "drop" or not supervised):
            counts["dropped"] += 1
            continue
        counts.update(documents=1, tokens=length, supervised_tokens=supervised, truncated=int(overlong))
        for at in range(0, length, seq_len):  # More than once only for plain text.
            size = min(seq_len, length - at)
            yield start + at, size, min(size, length - at - 1), first_label if labelled else -1


def best_fit(lengths: list[int], capacity: int) -> list[list[int]]:
    """Group indices so that no group exceeds `capacity`: longest first, each into the tightest space."""
    groups: list[list[int]] = []
    group: list[int]
    with_space: dict[int, list[list[int]]] = defaultdict(list)
    spaces: list[int] = []  # The keys of `with_space` that have a group, ascending.
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        at = bisect.bisect_left(spaces, lengths[index])
        if at == len(spaces):
            space, group = capacity, []
            groups.append(group)
        else:
            space, group = spaces[at], with_space[spaces[at]].pop()
            if not with_space[space]:
                del spaces[at]
        group.append(index)
        space -= lengths[index]
        if not with_space[space]:
            bisect.insort(spaces, space)
        with_space[space].append(group)
    return sorted(sorted(group) for group in groups)
