"""One description of a tensor of the model: its name, its whole shape, and the part that this rank holds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from meshwright.runtime.mesh import Axis


@dataclass(frozen=True)
class Box:
    """A rectangular part of a tensor."""

    start: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in self._dims())

    def overlap(self, other: "Box") -> "Box | None":
        start = tuple(map(max, self.start, other.start))
        stop = [min(a + m, b + n) for (a, m), (b, n) in zip(self._dims(), other._dims(), strict=True)]
        size = tuple(high - low for low, high in zip(start, stop, strict=True))
        return Box(start, size) if all(length > 0 for length in size) else None

    def within(self, outer: "Box") -> "Box":
        """The same elements, counted from the corner of `outer`."""
        return Box(tuple(a - b for a, b in zip(self.start, outer.start, strict=True)), self.size)

    def _dims(self) -> Iterator[tuple[int, int]]:
        return zip(self.start, self.size, strict=True)


@dataclass(frozen=True)
class Copies:
    """The ranks that hold equal copies of a shard, and this rank's place among them."""

    axes: tuple[str, ...]
    """The axes along which those ranks lie. Shards that name the same axes have the same ranks."""
    index: int
    count: int

    @classmethod
    def along(cls, axes: Iterable[Axis]) -> "Copies":
        names, index, count = [], 0, 1
        for axis in axes:
            if axis.size > 1:
                names.append(axis.name)
                index, count = index * axis.size + axis.rank, count * axis.size
        return cls(tuple(names), index, count)


@dataclass(frozen=True, eq=False)
class Shard:
    """This rank's part of a parameter, a buffer or a tensor of optimizer state."""

    name: str
    """The name in the unsplit, unwrapped model."""
    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    start: tuple[int, ...]
    """Where `local` begins in the whole tensor."""
    local: torch.Tensor
    """A plain tensor, possibly empty. Writing to it changes the model."""
    owner: bool = True
    """True for exactly one of the copies of these elements: the one that is counted."""
    trainable: bool = False
    aliases: tuple[str, ...] = ()
    """Other names of a tied weight."""
    copies: Copies | None = None
    """The ranks that share the work of saving these elements. With None, the owner saves them all."""
    on_device: torch.Tensor | None = None
    """If `local` is offloaded to the host: a tensor without storage, whose `grad` sums its gradient."""

    @property
    def gradient_holder(self) -> torch.Tensor:
        return self.local if self.on_device is None else self.on_device

    @classmethod
    def whole(cls, name: str, tensor: torch.Tensor, owner: bool = True) -> "Shard":
        """The shard that is all of `tensor`."""
        return cls(name, tuple(tensor.shape), (0,) * tensor.ndim, tensor, owner)

    @property
    def box(self) -> Box:
        return Box(self.start, tuple(self.local.shape))
