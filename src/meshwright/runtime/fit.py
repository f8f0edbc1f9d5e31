"""The one check of whether stored tensors fit a model, for pretrained files and checkpoints alike."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Protocol, TypeVar

from meshwright.errors import InputError, list_names


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


StoredTensor = TypeVar("StoredTensor", bound=Shaped)


def check_fit(
    origin: object,
    stored: Mapping[str, StoredTensor],
    shapes: Mapping[str, tuple[int, ...]],
    optional: Collection[str] = (),
    unused: Collection[str] = (),
) -> dict[str, StoredTensor]:
    """Return the stored tensors that the model has, or list all that are missing, extra or misshapen.

    `origin` may lack what is `optional` and add what is `unused`. Both hold names or wildcard patterns.
    """
    problems = {
        "missing": _except(shapes.keys() - stored.keys(), optional),
        "not in the model": _except(stored.keys() - shapes.keys(), unused),
        "misshapen": [
            f"{name} is {list(stored[name].shape)} for the model's {list(shape)}"
            for name, shape in shapes.items()
            if name in stored and stored[name].shape != tuple(shape)
        ],
    }
    if lines := [f"  {kind}: {list_names(names)}" for kind, names in problems.items() if names]:
        raise InputError("\n".join([f"The weights of {origin} do not fit the model.", *lines]))
    return {name: tensor for name, tensor in stored.items() if name in shapes}


def _except(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    return [name for name in set(names) - set(patterns) if not any(fnmatchcase(name, p) for p in patterns)]
