"""Tensors that are read a box at a time, and rearrangements of them that read no more than is asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from meshwright.runtime.shards import Box


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor that is not in memory. `read(box)` returns the part `tensor[box.slices]`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[Box], torch.Tensor]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "LazyTensor":
        return cls(tuple(tensor.shape), tensor.dtype, lambda box: tensor[box.slices])

    def whole(self) -> torch.Tensor:
        return self.read(Box.whole(self.shape))

    def to(self, dtype: torch.dtype) -> "LazyTensor":
        return LazyTensor(self.shape, dtype, lambda box: self.read(box).to(dtype))

    def narrow(self, dim: int, start: int, size: int) -> "LazyTensor":
        def read(box: Box) -> torch.Tensor:
            return self.read(Box(_with(box.start, dim, box.start[dim] + start), box.size))

        return LazyTensor(_with(self.shape, dim, size), self.dtype, read)

    def select(self, index: int) -> "LazyTensor":
        """`tensor[index]`."""
        return LazyTensor(
            self.shape[1:], self.dtype, lambda box: self.read(Box((index, *box.start), (1, *box.size)))[0]
        )

    def unsqueeze(self) -> "LazyTensor":
        """`tensor[None]`."""
        return LazyTensor(
            (1, *self.shape), self.dtype, lambda box: self.read(Box(box.start[1:], box.size[1:]))[None]
        )

    def transpose(self, first: int, second: int) -> "LazyTensor":
        def swap(values: tuple[int, ...]) -> tuple[int, ...]:
            return _with(_with(values, first, values[second]), second, values[first])

        def read(box: Box) -> torch.Tensor:
            return self.read(Box(swap(box.start), swap(box.size))).transpose(first, second)

        return LazyTensor(swap(self.shape), self.dtype, read)


def concatenate(parts: Sequence[LazyTensor], dim: int) -> LazyTensor:
    places, length = [], 0
    for part in parts:
        places.append(Box(_with((0,) * len(part.shape), dim, length), part.shape))
        length += part.shape[dim]

    def read(box: Box) -> torch.Tensor:
        joined = torch.empty(box.size, dtype=parts[0].dtype)
        for part, place in zip(parts, places, strict=True):
            if shared := place.overlap(box):
                joined[shared.within(box).slices] = part.read(shared.within(place))
        return joined

    return LazyTensor(_with(parts[0].shape, dim, length), parts[0].dtype, read)


def _with(values: tuple[int, ...], dim: int, value: int) -> tuple[int, ...]:
    changed = list(values)
    changed[dim] = value
    return tuple(changed)
