"""Invertible conversions between the tensors of a file and those of a model.

A mapper changes the tensors that its patterns match and passes on the rest. In a pattern `*` stands for any
text, which is carried over to the same `*` of the other patterns. Nothing is read until a result is.
"""

import itertools
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from meshwright.errors import InputError, list_names
from meshwright.weights.lazy import LazyTensor, concatenate

Tensors = Mapping[str, LazyTensor]
Change = tuple[Collection[str], Tensors]


class Mapper(ABC):
    @abstractmethod
    def changes(self, tensors: Tensors) -> Iterable[Change]:
        """Yield pairs of the names that are used up and a dict of the tensors that take their place."""

    @abstractmethod
    def inverse(self) -> "Mapper":
        """Return the mapper that undoes this one, which export applies."""

    def __call__(self, tensors: Tensors) -> dict[str, LazyTensor]:
        changes = list(self.changes(tensors))
        used = {name for names, _ in changes for name in names}
        result = {name: tensor for name, tensor in tensors.items() if name not in used}
        for _, made in changes:
            if twice := made.keys() & result.keys():
                raise InputError(f"More than one tensor is mapped to {list_names(twice)}.")
            result.update(made)
        return result


class Chain(Mapper):
    """Mappers in sequence: each sees the result of the one before. `Chain()` changes nothing."""

    def __init__(self, *mappers: Mapper) -> None:
        self.mappers = mappers

    def changes(self, tensors: Tensors) -> Iterator[Change]:
        result = tensors
        for mapper in self.mappers:
            result = mapper(result)
        used = [name for name, tensor in tensors.items() if result.get(name) is not tensor]
        yield used, {name: tensor for name, tensor in result.items() if tensors.get(name) is not tensor}

    def inverse(self) -> Mapper:
        return Chain(*(mapper.inverse() for mapper in reversed(self.mappers)))


class SideBySide(Mapper):
    """Mappers that all see the same input, so that none acts on another's result."""

    def __init__(self, *mappers: Mapper) -> None:
        self.mappers = mappers

    def changes(self, tensors: Tensors) -> Iterator[Change]:
        for mapper in self.mappers:
            yield from mapper.changes(tensors)

    def inverse(self) -> Mapper:
        return SideBySide(*(mapper.inverse() for mapper in self.mappers))


@dataclass(frozen=True)
class Rename(Mapper):
    """Changes names: `Rename("h.*", "layers.*")`."""

    old: str
    new: str

    def changes(self, tensors: Tensors) -> Iterator[Change]:
        for name, stars in _find(self.old, tensors):
            yield [name], {_fill(self.new, stars): tensors[name]}

    def inverse(self) -> Mapper:
        return Rename(self.new, self.old)


@dataclass(frozen=True)
class Concatenate(Mapper):
    """Joins tensors: `Concatenate(["*.gate", "*.up"], "*.gate_up")`. Unequal parts need `sizes`."""

    parts: Sequence[str]
    whole: str
    dim: int = 0
    sizes: Sequence[int] | None = None

    def changes(self, tensors: Tensors) -> Iterator[Change]:
        for stars in dict.fromkeys(stars for part in self.parts for _, stars in _find(part, tensors)):
            names = [_fill(part, stars) for part in self.parts]
            parts = _joinable(tensors, names, self.dim)
            lengths = [part.shape[self.dim] for part in parts]
            if lengths != list(self.sizes or lengths[:1] * len(parts)):
                expected = f"sizes={list(self.sizes)}" if self.sizes else "equal ones, as no sizes are given"
                raise InputError(f"{', '.join(names)} have lengths {lengths}; expected {expected}.")
            yield names, {_fill(self.whole, stars): concatenate(parts, self.dim)}

    def inverse(self) -> Mapper:
        return Split(self.whole, self.parts, self.dim, self.sizes)


@dataclass(frozen=True)
class Split(Mapper):
    """Cuts a tensor: `Split("*.qkv", ["*.q", "*.k", "*.v"], sizes=[64, 16, 16])`, or into equal parts."""

    whole: str
    parts: Sequence[str]
    dim: int = 0
    sizes: Sequence[int] | None = None

    def changes(self, tensors: Tensors) -> Iterator[Change]:
        for name, stars in _find(self.whole, tensors):
            whole, count = _with_dims(tensors, name, self.dim), len(self.parts)
            sizes = self.sizes or [whole.shape[self.dim] // count] * count
            if sum(sizes) != whole.shape[self.dim] or len(sizes) != count:
                raise InputError(
                    f"{name} of shape {whole.shape} does not split into {count} parts of {list(sizes)}."
                )
            spans = zip(self.parts, itertools.accumulate(sizes, initial=0), sizes, strict=False)
            yield [name], {_fill(part, stars): whole.narrow(self.dim, at, size) for part, at, size in spans}

    def inverse(self) -> Mapper:
        return Concatenate(self.parts, self.whole, self.dim, self.sizes)


@dataclass(frozen=True)
class Stack(Mapper):
    """Stacks tensors on a new first dim: `Stack("*.experts.#.up", "*.experts.up")`. `#` counts from 0."""

    parts: str
    whole: str

    def changes(self, tensors: Tensors) -> Iterator[Change]:
        for stars, count in Counter(stars for _, stars in _find(self.parts, tensors)).items():
            names = [_fill(self.parts.replace("#", str(index)), stars) for index in range(count)]
            parts = [part.unsqueeze() for part in _joinable(tensors, names, None)]
            yield names, {_fill(self.whole, stars): concatenate(parts, 0)}

    def inverse(self) -> Mapper:
        return Unstack(self.whole, self.parts)


@dataclass(frozen=True)
class Unstack(Mapper):
    """Takes a tensor's first dim apart: `Unstack("*.experts.up", "*.experts.#.up")`."""

    whole: str
    parts: str

    def changes(self, tensors: Tensors) -> Iterator[Change]:
        for name, stars in _find(self.whole, tensors):
            whole = _with_dims(tensors, name, 0)
            names = [_fill(self.parts.replace("#", str(index)), stars) for index in range(whole.shape[0])]
            yield [name], {part: whole.select(index) for index, part in enumerate(names)}

    def inverse(self) -> Mapper:
        return Stack(self.parts, self.whole)


@dataclass(frozen=True)
class Transpose(Mapper):
    """`Transpose("*.c_attn.weight")` swaps two dims, by default the last two."""

    pattern: str
    dims: tuple[int, int] = (-2, -1)

    def changes(self, tensors: Tensors) -> Iterator[Change]:
        for name, _ in _find(self.pattern, tensors):
            yield [name], {name: _with_dims(tensors, name, *self.dims).transpose(*self.dims)}

    def inverse(self) -> Mapper:
        return self


@dataclass(frozen=True)
class Cast(Mapper):
    """`Cast("*", torch.bfloat16, torch.float32)` turns the matching tensors of one dtype into another."""

    pattern: str
    old: torch.dtype
    new: torch.dtype

    def changes(self, tensors: Tensors) -> Iterator[Change]:
        for name, _ in _find(self.pattern, tensors):
            if tensors[name].dtype == self.old:
                yield [name], {name: tensors[name].to(self.new)}

    def inverse(self) -> Mapper:
        return Cast(self.pattern, self.new, self.old)


def _find(pattern: str, names: Iterable[str]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each matching name, with the text that stands for each `*`."""
    regex = re.compile(re.escape(pattern).replace(r"\*", "(.*)").replace(r"\#", r"\d+"))
    return ((name, found.groups()) for name in names if (found := regex.fullmatch(name)))


def _fill(pattern: str, stars: tuple[str, ...]) -> str:
    if pattern.count("*") != len(stars):
        raise InputError(f"The pattern {pattern!r} needs as many `*` as its counterpart, {len(stars)}.")
    return "".join(text + star for text, star in zip(pattern.split("*"), (*stars, ""), strict=True))


def _with_dims(tensors: Tensors, name: str, *dims: int) -> LazyTensor:
    shape = tensors[name].shape
    if absent := [dim for dim in dims if not -len(shape) <= dim < len(shape)]:
        raise InputError(f"{name} of shape {shape} has no dim {absent[0]}.")
    return tensors[name]


def _joinable(tensors: Tensors, names: Sequence[str], dim: int | None) -> list[LazyTensor]:
    """The named tensors, which must agree in dtype and in every dim but `dim`."""
    if missing := [name for name in names if name not in tensors]:
        raise InputError(f"The weights lack {list_names(missing)}.")
    first = tensors[names[0]]
    for name in names:
        part = tensors[name]
        if dim is None:
            fits = part.shape == first.shape
        else:
            fits = _with_dims(tensors, name, dim).narrow(dim, 0, 0).shape == first.narrow(dim, 0, 0).shape
        if not fits or part.dtype != first.dtype:
            raise InputError(
                f"{name} ({part.shape}, {part.dtype}) cannot be joined to "
                f"{names[0]} ({first.shape}, {first.dtype})."
            )
    return [tensors[name] for name in names]
