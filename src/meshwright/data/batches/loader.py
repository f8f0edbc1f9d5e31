"""This rank's share of each global batch, cut into micro-batches and prepared ahead of the step."""

import gc
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader

from meshwright.config.batches import BatchPlan
from meshwright.data.batches.datasets import Datasets, IndexedIterable, seed_sample
from meshwright.data.batches.order import Mixture, Pick, Position
from meshwright.errors import InputError
from meshwright.runtime.transfer import pinned

_AHEAD = 2
_Plain = str | bytes | int | float | None


@dataclass(frozen=True)
class BatchIndices:
    """The source and index of each sample in a global batch."""

    picks: list[Pick]
    first: int
    """The number of samples in all earlier batches."""
    position: Position = ()
    """The position in the data order after this batch."""
    mixture: Mixture | None = None
    full_size: int | None = None
    """The step's batch size, which a run's last batch may fall short of."""


@dataclass(frozen=True)
class MicroBatch:
    rows: slice
    """The rows of the rank's batch that belong to this micro-batch. Real rows come before filler."""
    places: range
    """The real rows' places in the global batch."""
    prepared: Any = None
    """The result of `Loader.prepare` for these rows."""

    @property
    def size(self) -> int:
        return self.rows.stop - self.rows.start


@dataclass(frozen=True)
class Batch:
    """One rank's share of a global batch. `data` holds the collated samples, on the host."""

    indices: BatchIndices
    data: Any
    micro_batches: list[MicroBatch]

    @property
    def size(self) -> int:
        return self.micro_batches[-1].rows.stop

    @cached_property
    def real(self) -> torch.Tensor:
        return torch.tensor([row < len(m.places) for m in self.micro_batches for row in range(m.size)])


def take_rows(tree: Any, rows: slice | int, total: int, strict: bool = True) -> Any:
    """Select from a batch of `total` rows. A tensor of another length is kept whole, unless `strict`."""
    if isinstance(tree, torch.Tensor | np.ndarray):
        if tree.ndim and len(tree) == total:
            return tree[rows]
        if tree.ndim and strict:
            raise InputError(
                f"collate made a tensor of shape {tuple(tree.shape)} from {total} samples; each tensor needs "
                "one row for each sample, so that it can be cut into micro-batches."
            )
        return tree
    if _is_column(tree, total):
        return tree[rows]
    if strict and not (isinstance(tree, Mapping | list | tuple | _Plain) or is_dataclass(tree)):
        raise InputError(
            f"collate made a {type(tree).__name__}; use tensors, dicts, lists, tuples or dataclasses."
        )
    return _map_branches(lambda branch: take_rows(branch, rows, total, strict), tree)


def holds_tensors(tree: Any) -> bool:
    found: list[bool] = []
    _map_branches(lambda branch: found.append(holds_tensors(branch)), tree)
    return isinstance(tree, torch.Tensor | np.ndarray) or any(found)


def _is_column(tree: Any, total: int) -> bool:
    """Whether `tree` is a list with one plain value, list or dict for each sample."""
    if not isinstance(tree, list | tuple) or len(tree) != total or hasattr(tree, "_fields"):
        return False
    # torch's default collate turns samples of several strings into a list of tuples, each a column.
    return not holds_tensors(tree) and not all(type(item) is tuple and len(item) == total for item in tree)


def map_batch(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Apply `function` to every tensor, also inside dataclasses and mappings such as `BatchEncoding`."""
    if isinstance(tree, torch.Tensor):
        return function(tree)
    return _map_branches(lambda branch: map_batch(function, branch), tree)


def _map_branches(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: function(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        parts = list(map(function, tree))
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    if is_dataclass(tree) and not isinstance(tree, type):
        return replace(tree, **{f.name: function(getattr(tree, f.name)) for f in fields(tree) if f.init})
    return tree


def sequential_indices(samples: int, size: int) -> Iterator[BatchIndices]:
    """Batches that take each sample once, in order."""
    for first in range(0, samples, size):
        yield BatchIndices([(0, index) for index in range(first, min(first + size, samples))], first)


@dataclass(frozen=True)
class Loader:
    datasets: Datasets
    sources: Sequence[Any]
    plan: Callable[[int | None], BatchPlan]
    """The plan for a batch's `full_size`."""
    rank: int
    seed: int
    device: torch.device
    prepare: Callable[[Any], Any] = lambda rows: None
    """A function that the prefetch thread calls with each micro-batch's rows."""

    def batches(self, steps: Iterable[BatchIndices]) -> Iterator[Batch]:
        if self.datasets.workers:
            yield from DataLoader(
                cast(Any, self),  # torch needs only `__getitem__`.
                batch_size=None,
                sampler=steps,
                num_workers=self.datasets.workers,
                collate_fn=_unchanged,
                worker_init_fn=_start_worker,
                generator=torch.Generator(),
            )
        elif self.datasets.corpus is None:  # A thread would share the random generators with the step.
            yield from map(self.__getitem__, steps)
        else:
            with ThreadPoolExecutor(1, "prefetch") as pool:
                ahead: deque[Any] = deque()
                for indices in steps:
                    ahead.append(pool.submit(self._prefetched, indices))
                    if len(ahead) > _AHEAD:
                        yield ahead.popleft().result()
                yield from (future.result() for future in ahead)

    def _prefetched(self, indices: BatchIndices) -> Batch:
        batch = self[indices]
        data = {key: pinned(rows, self.device) for key, rows in batch.data.items()}
        parts = [
            replace(part, prepared=self.prepare(take_rows(data, part.rows, batch.size)))
            for part in batch.micro_batches
        ]
        return Batch(indices, data, parts)

    def __getitem__(self, indices: BatchIndices) -> Batch:
        plan = self.plan(indices.full_size)
        dealt = plan.deal(len(indices.picks), self.rank)
        samples = {place: self._sample(indices, place) for places in dealt for place in places}
        template = next(iter(samples.values())) if samples else self._sample(indices, 0)
        rows: list[Any] = []
        micro_batches = []
        for places in dealt:
            size = plan.rows if plan.fixed_shape else max(len(places), 1)
            micro_batches.append(MicroBatch(slice(len(rows), len(rows) + size), places))
            rows += [samples[place] for place in places]
            rows += [self.datasets.filler(template) for _ in range(size - len(places))]
        return Batch(indices, self.datasets.collate(rows), micro_batches)

    def _sample(self, indices: BatchIndices, place: int) -> Any:
        source, index = indices.picks[place]
        dataset = self.sources[source]
        if (corpus := self.datasets.corpus) is not None:
            if corpus.with_next is None:
                return dataset[index]
            next_source, next_index = indices.picks[(place + 1) % len(indices.picks)]
            if len(indices.picks) == 1:  # The last batch may hold no other row.
                next_index = (index + 1) % len(dataset)
            return corpus.with_next(dataset[index], self.sources[next_source][next_index])
        # Random augmentation must not depend on which rank reads the sample. A rank also reads the
        # items of an iterable that other ranks use, so each item that it passes is seeded too.
        first = dataset.next_index(index) if isinstance(dataset, IndexedIterable) else index
        for current in range(first, index + 1):
            seed_sample(self.seed, indices.first + place - (index - current))
            sample = dataset[current]
        return sample


class Lookahead:
    """It reads a batch ahead, so that a step can tell the other ranks that the next one cannot be taken."""

    def __init__(self, batches: Iterator[Batch], is_safe: bool) -> None:
        """A user's dataset is not read early, since it may draw from the generators that the step uses."""
        self._batches, self._is_safe = batches, is_safe
        self._next: Batch | None = None
        self.failure: Exception | None = None

    def take(self) -> Batch:
        batch, self._next = self._next or next(self._batches), None
        return batch

    def next_fails(self) -> bool:
        if self._is_safe and self._next is None:
            try:
                self._next = next(self._batches, None)
            except Exception as error:
                self.failure = error
        return self.failure is not None


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(_: int) -> None:
    gc.enable()  # The loop turns the collector off, and runs it only in its own process.
    _ignore_outside_sigterm()


def _ignore_outside_sigterm() -> None:
    """Ignore SIGTERM unless the parent rank sent it. Slurm signals workers while the rank has to save."""

    def listen() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=listen, daemon=True).start()
