"""What a job trains on, in one form for the built-in data and for a user's torch datasets."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate

from meshwright.config.task import RowKind
from meshwright.data.corpus.corpus import Corpus
from meshwright.data.corpus.sequences import PADDING
from meshwright.errors import InputError
from meshwright.runtime.seeds import seed_host


@dataclass(frozen=True)
class Data:
    """Your own data. A dataset has `__len__` and `__getitem__`, or is an iterable."""

    train: Any = None
    eval: Any = None
    """A dataset, or a dict of named ones."""
    collate: Callable[[list[Any]], Any] = default_collate
    """A function from a list of samples to a batch, whose tensors have one row for each sample."""
    workers: int = 0
    """Processes on each rank that prepare batches ahead. With 0, a batch is made when it is needed."""


@dataclass(frozen=True)
class Datasets:
    """The sources of a mixture with their weights, and the held-out sets by name."""

    sources: Sequence[Any]
    weights: Sequence[float]
    eval: Mapping[str, Any]
    collate: Callable[[list[Any]], Any]
    workers: int = 0
    corpus: Corpus | None = None
    """The built-in data, or None for a user's. Its samples use no randomness, and padding can be filler."""
    identity: dict[str, Any] = field(default_factory=dict)

    @property
    def held_out(self) -> dict[str, Any]:
        """What tells each held-out set from another: its content, or for a user's only its length."""
        return {
            name: getattr(data, "fingerprint", None) if self.corpus else len(data)
            for name, data in self.eval.items()
        }

    @property
    def has_iterable(self) -> bool:
        return any(isinstance(source, IndexedIterable) for source in self.sources)

    def filler(self, sample: Any) -> Any:
        """A row that stands in for a missing one: padding, or for a user's data a copy of a real sample."""
        if self.corpus is None:
            return sample
        return {
            key: np.full_like(row, PADDING.get(key.removeprefix("next_"), 0)) for key, row in sample.items()
        }


class ListedIterable(list[Any]):
    """The items of an iterable, read into memory."""


class IndexedIterable:
    """Gives an iterable an index. The iterable starts again when it ends, or to reach an earlier item."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        self._iterable = iterable
        self._items = self._repeat()
        self._index, self._item = -1, None
        self._ahead: deque[Any] = deque()

    def __len__(self) -> int:
        return 2**62

    def read_ahead(self, count: int, seed: int) -> ListedIterable:
        """The first items, seeded as the loader seeds them. They are kept, since they may not come again."""
        with _generators_restored():
            for index in range(count):
                seed_sample(seed, index)
                self._ahead.append(next(self._items))
        return ListedIterable(self._ahead)

    def next_index(self, wanted: int) -> int:
        """The first item that has to be read in order to reach `wanted`."""
        return min(self._index + 1, wanted) if wanted >= self._index else 0

    def __getitem__(self, index: int) -> Any:
        if index < self._index:
            self._items, self._index, self._ahead = self._repeat(), -1, deque()
        while self._index < index:
            self._item = self._ahead.popleft() if self._ahead else next(self._items)
            self._index += 1
        return self._item

    def _repeat(self) -> Iterator[Any]:
        count = 0
        while True:
            before = count
            for item in self._iterable:
                count += 1
                yield item
            if count == before:
                raise InputError(f"The iterable dataset has no more items after {count}.")


def seed_sample(seed: int, number: int) -> None:
    """Seed the generators for reading the sample that has this number in the run."""
    seed_host(seed, "sample", number)


@contextmanager
def _generators_restored() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _as_indexed(dataset: Any) -> Any:
    """A held-out set with an index. An iterable is seeded first, so that every rank gets the same items."""
    if is_indexed(dataset):
        return dataset
    with _generators_restored():
        seed_host("held out")
        return ListedIterable(dataset)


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
    """Check a user's data, which is a `Data` or just a dataset to train on."""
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
    sources = (
        [] if data.train is None else [data.train if is_indexed(data.train) else IndexedIterable(data.train)]
    )
    if data.workers and sources and isinstance(sources[0], IndexedIterable):
        raise InputError(f"Data.workers={data.workers} needs a dataset with a length; use 0 for an iterable.")
    held_out = {name: _as_indexed(dataset) for name, dataset in held_out.items()}
    identity = {"data.train length": [len(source) for source in sources]}
    return Datasets(sources, [1.0] * len(sources), held_out, data.collate, data.workers, identity=identity)


def check_samples(datasets: Datasets, kind: RowKind) -> None:
    """A user's pairs or labelled rows must look like those of the built-in data."""
    rows = ["input_ids", "attention_mask", "targets"]
    keys = rows if kind == "pairs" else [*rows, "label", *(f"next_{key}" for key in rows)]
    for dataset in () if kind == "documents" or datasets.has_iterable else datasets.sources:
        if datasets.collate is default_collate and not (
            isinstance(s := dataset[0], Mapping) and s.keys() >= {*keys}
        ):
            raise InputError(f"The task reads {kind}, so each sample must be a dict with {', '.join(keys)}.")


def _stack(rows: list[dict[str, np.ndarray]]) -> dict[str, torch.Tensor]:
    return {key: torch.from_numpy(np.stack([row[key] for row in rows])) for key in rows[0]}
