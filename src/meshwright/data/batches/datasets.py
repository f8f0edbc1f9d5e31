"""What a job trains on, in one form for the built-in data and for a user's torch datasets."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate

from meshwright.data.corpus.corpus import Corpus
from meshwright.data.read.rows import IGNORE
from meshwright.errors import InputError


@dataclass(frozen=True)
class Data:
    """Your own data. A dataset has `__len__` and `__getitem__`, or is an iterable."""

    train: Any = None
    eval: Any = None
    """A dataset, or a dict of named ones."""
    collate: Callable[[list[Any]], Any] = default_collate
    """From a list of samples to a tree whose tensors have one row for each."""
    workers: int = 0
    """Processes on each rank that prepare batches ahead. With 0, a batch is made when it is needed."""


@dataclass(frozen=True)
class Datasets:
    sources: Sequence[Any]
    weights: Sequence[float]
    eval: Mapping[str, Any]
    collate: Callable[[list[Any]], Any]
    workers: int = 0
    corpus: Corpus | None = None
    """Set for the built-in data, whose samples use no randomness and can be blanked."""
    identity: dict[str, Any] = field(default_factory=dict)

    @property
    def is_stream(self) -> bool:
        return any(isinstance(source, Stream) for source in self.sources)

    def filler(self, sample: Any) -> Any:
        """A row that stands in for a missing one: padding, or for a user's data a copy of a real sample."""
        if self.corpus is None:
            return sample
        return {key: np.full_like(row, IGNORE if key == "targets" else 0) for key, row in sample.items()}


class Stream:
    """An iterable, indexed by its items' count and started again when it ends. Going back replays it."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        self._iterable = iterable
        self._items: Iterator[Any] = iter(())
        self._index, self._item = -1, None

    def __len__(self) -> int:
        return 2**62

    def next_index(self, wanted: int) -> int:
        """The first item that has to be read in order to reach `wanted`."""
        return min(self._index + 1, wanted) if wanted >= self._index else 0

    def __getitem__(self, index: int) -> Any:
        if index < self._index:
            self._items, self._index = iter(()), -1
        while self._index < index:
            try:
                self._item = next(self._items)
                self._index += 1
            except StopIteration:
                self._restart()
        return self._item

    def _restart(self) -> None:
        self._items = iter(self._iterable)
        try:
            self._item = next(self._items)
        except StopIteration:
            raise InputError(f"The iterable dataset has no more items after {self._index + 1}.") from None
        self._index += 1


def is_indexed(dataset: Any) -> bool:
    has_both = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return has_both and not isinstance(dataset, IterableDataset)


def from_corpus(corpus: Corpus) -> Datasets:
    identity = {
        "data.train": [source.fingerprint for source in corpus.train],
        "data.train weights": [round(weight, 12) for weight in corpus.weights],
    }
    return Datasets(corpus.train, corpus.weights, corpus.eval, _stack, corpus=corpus, identity=identity)


def from_user(data: Any) -> Datasets:
    """`data` is a `Data`, or just a dataset to train on."""
    data = data if isinstance(data, Data) else Data(data)
    if data.workers < 0:
        raise InputError(f"Data.workers={data.workers} must be 0 or more.")
    held_out = data.eval if isinstance(data.eval, dict) else {} if data.eval is None else {"": data.eval}
    for dataset in (*([] if data.train is None else [data.train]), *held_out.values()):
        if isinstance(dataset, str | torch.utils.data.DataLoader) or not (
            is_indexed(dataset) or isinstance(dataset, Iterable)
        ):
            raise InputError(
                f"data must be a dataset or an iterable of samples, not a {type(dataset).__name__}."
            )
        if is_indexed(dataset) and len(dataset) == 0:
            raise InputError(f"The dataset {type(dataset).__name__} is empty.")
    sources = [] if data.train is None else [data.train if is_indexed(data.train) else Stream(data.train)]
    if data.workers and sources and isinstance(sources[0], Stream):
        raise InputError(f"Data.workers={data.workers} needs a dataset with a length; use 0 for an iterable.")
    held_out = {name: dataset if is_indexed(dataset) else list(dataset) for name, dataset in held_out.items()}
    identity = {"data.train length": [len(source) for source in sources]}
    return Datasets(sources, [1.0] * len(sources), held_out, data.collate, data.workers, identity=identity)


def _stack(rows: list[dict[str, np.ndarray]]) -> dict[str, torch.Tensor]:
    return {key: torch.from_numpy(np.stack([row[key] for row in rows])) for key in rows[0]}
