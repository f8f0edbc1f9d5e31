"""The global order: the next sample is a function of the seed and of how many each source has given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Position = tuple[int, ...]
"""The samples taken so far from each source. A loader has no other state."""
Pick = tuple[int, int]
"""A source, and a sample's index in it."""


class Mixture(NamedTuple):
    weights: tuple[float, ...]
    origin: Position
    """Where these weights began to hold."""


@dataclass(frozen=True)
class DataOrder:
    sizes: Sequence[int]
    weights: Sequence[float]
    """Each source's share of the samples. They sum to 1."""
    seed: int
    shuffle: bool = True
    origin: Position = ()
    """The shares are counted from here, so that new weights make up for nothing that came before."""

    def take(self, position: Position, count: int) -> tuple[list[Pick], Position]:
        """The next `count` samples, and the position after them."""
        origin = self.origin or (0,) * len(position)
        since, sources = [now - then for now, then in zip(position, origin, strict=True)], []
        for total in range(sum(since) + 1, sum(since) + count + 1):
            # The source that is furthest behind its share.
            source = max(range(len(since)), key=lambda s: self.weights[s] * total - since[s])
            since[source] += 1
            sources.append(source)
        taken = [more + then for more, then in zip(since, origin, strict=True)]
        indices = [iter(self._indices(s, position[s], taken[s])) for s in range(len(taken))]
        return [(source, next(indices[source])) for source in sources], tuple(taken)

    def _indices(self, source: int, start: int, stop: int) -> list[int]:
        epochs, places = np.divmod(np.arange(start, stop), self.sizes[source])
        for epoch in np.unique(epochs).tolist() if self.shuffle else ():
            keys = np.random.SeedSequence([source, epoch, self.seed]).generate_state(6, np.uint64)
            places[epochs == epoch] = _permute(places[epochs == epoch], self.sizes[source], keys)
        return places.tolist()


def _permute(places: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """A random permutation of `range(size)` at a few places, without ever holding the whole of it.

    A Feistel network permutes a range of 4ⁿ numbers; applying it again until the result is below `size`
    permutes the smaller range.
    """
    bits = max(((size - 1).bit_length() + 1) // 2, 2)
    mask = np.uint64((1 << bits) - 1)
    values, pending = places.astype(np.uint64), np.arange(len(places))
    while len(pending):
        left: np.ndarray
        right: np.ndarray
        left, right = values[pending] >> bits, values[pending] & mask
        for key in keys:
            mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> 29)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> 32) & mask)
        values[pending] = (left << bits) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
