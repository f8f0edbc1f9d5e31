"""Fixed-length sequences over memory-mapped tokens, in any order."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from meshwright.config.data import DataConfig
from meshwright.data.corpus.cache import digest, map_array, open_entry
from meshwright.data.corpus.packing import Extent, write_index
from meshwright.data.read.rows import IGNORE
from meshwright.errors import InputError

Arrays = dict[str, np.ndarray]
PADDING = {"input_ids": 0, "position_ids": 0, "attention_mask": 0, "targets": IGNORE}


@dataclass(frozen=True)
class Stats:
    documents: int
    """Rows that are in the sequences."""
    tokens: int
    """Positions that are not padding."""
    supervised_tokens: int
    """Positions that have a target."""
    truncated: int
    """Rows that lost their end."""
    dropped: int
    """Rows that are left out: empty ones, and over-long ones that are dropped or would keep no target."""
    equal: int = 0
    """Of those, the pairs whose answers are equal, or became equal when they were cut."""


class _CutText:
    """Sequences of plain text: the documents are joined, and cut every `seq_len` tokens."""

    def __init__(self, extent: Extent, seq_len: int) -> None:
        self.extent, self.seq_len = extent, seq_len
        documents, tokens = len(extent.rows), extent.stop - extent.start
        self.count = -(-tokens // seq_len)
        self.stats = Stats(documents, tokens, tokens - documents, 0, 0)

    def fill(self, index: int, out: Arrays) -> int:
        store = self.extent.store
        start = self.extent.start + index * self.seq_len
        tokens = store.tokens(start, min(start + self.seq_len + 1, self.extent.stop))
        length = min(len(tokens), self.seq_len)
        out["input_ids"][:length] = tokens[:length]
        out["targets"][: len(tokens) - 1] = tokens[1:]
        first, last = store.token_starts.searchsorted((start, start + length), "right")
        ends = store.token_starts[first:last] - start
        out["targets"][ends - 1] = IGNORE
        begins = np.zeros(length + 1, np.int64)
        begins[ends] = ends
        out["position_ids"][:length] = np.arange(length) - np.maximum.accumulate(begins[:length])
        return length

    def spans(self, index: int) -> list[tuple[int, int]]:
        """The first token and the length of each row, or part of one, in the sequence."""
        start, starts = self.extent.start + index * self.seq_len, self.extent.store.token_starts
        stop = min(start + self.seq_len, self.extent.stop)
        edges = [
            start,
            *starts[starts.searchsorted(start, "right") : starts.searchsorted(stop)].tolist(),
            stop,
        ]
        return [(first, end - first) for first, end in itertools.pairwise(edges)]


class _WholeRows:
    """Sequences of whole rows, which are placed by a cached index."""

    def __init__(self, extent: Extent, config: DataConfig) -> None:
        self.extent = extent
        key = digest(
            extent.store.digest, extent.start, extent.stop, config.seq_len, config.pack, config.overlong
        )
        folder = extent.store.folder / f"index-{key}"
        manifest = open_entry(folder, lambda: write_index(folder, extent, config), waiting=lambda: None)
        self._segments = map_array(folder / "segments.bin").reshape(-1, 4)
        self._starts = map_array(folder / "sequence_starts.bin")
        self.count = len(self._starts) - 1
        self.stats = Stats(**manifest["counts"])

    def fill(self, index: int, out: Arrays) -> int:
        store, at = self.extent.store, 0
        segments = self._segments[self._starts[index] : self._starts[index + 1]]
        for start, length, targets, label in segments.tolist():
            tokens = store.tokens(start, start + targets + 1)
            out["input_ids"][at : at + length] = tokens[:length]
            following = tokens[1:] if label < 0 else store.labels[label + 1 : label + length]
            out["targets"][at : at + targets] = following
            out["position_ids"][at : at + length] = np.arange(length)
            at += length
        return at

    def spans(self, index: int) -> list[tuple[int, int]]:
        return self._segments[self._starts[index] : self._starts[index + 1], :2].tolist()


class Sequences:
    """`sequences[i]` gives four int64 arrays of shape [seq_len].

    `targets[t]` is what position t must predict, or -100. `position_ids` restart at each document.
    `attention_mask` is 1 for the real tokens, which come first; `input_ids` are 0 in the padding.
    """

    sequences_per_sample = 1

    def __init__(self, name: str, extents: Sequence[Extent], config: DataConfig) -> None:
        self.name, self.seq_len = name, config.seq_len
        self._parts = [
            _CutText(extent, config.seq_len)
            if config.pack and not len(extent.store.labels)
            else _WholeRows(extent, config)
            for extent in extents
        ]
        *kept, dropped, _ = map(sum, zip(*(astuple(part.stats) for part in self._parts), strict=True))
        empty = sum(extent.store.empty_rows for extent in extents if extent.start == 0)
        self.stats = Stats(*kept, dropped + empty)  # type: ignore[call-arg]
        content = [(extent.store.digest, extent.start, extent.stop) for extent in extents]
        self.fingerprint = digest(content, config.seq_len, config.pack, self.stats.tokens)
        if not self.stats.supervised_tokens:
            cause = "its rows have no token with a label"
            if dropped:
                cause = f"data.seq_len={config.seq_len} cuts off or drops every supervised token; raise it"
            raise InputError(f"{name} leaves nothing to learn: {cause}.")

    def __len__(self) -> int:
        return sum(part.count for part in self._parts)

    @property
    def part_names(self) -> list[str]:
        return [part.extent.store.name for part in self._parts]

    def locate(self, index: int) -> tuple[int, int]:
        """Which of the extents holds a sequence, and its index there."""
        return locate([part.count for part in self._parts], index)

    def __getitem__(self, index: int) -> Arrays:
        part, index = self.locate(index)
        out = {key: np.full(self.seq_len, value, np.int64) for key, value in PADDING.items()}
        out["attention_mask"][: self._parts[part].fill(index, out)] = 1
        return out

    def origins(self, index: int) -> list[tuple[str, slice]]:
        """The file and line of each row in a sequence, and the positions that it takes."""
        part, index = self.locate(index)
        store, found, at = self._parts[part].extent.store, [], 0
        for start, length in self._parts[part].spans(index):
            row = int(store.token_starts.searchsorted(start, "right")) - 1
            offset = start - int(store.token_starts[row])
            found.append(
                (store.origin(row) + (f", from token {offset:,}" if offset else ""), slice(at, at + length))
            )
            at += length
        return found


def locate(sizes: Sequence[int], index: int) -> tuple[int, int]:
    """The part that holds an index of parts that are joined, and the index within it."""
    index, part = range(sum(sizes))[operator.index(index)], 0
    while index >= sizes[part]:
        index, part = index - sizes[part], part + 1
    return part, index
