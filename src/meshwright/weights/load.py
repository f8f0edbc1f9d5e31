"""Filling this rank's shards from a source. Each rank reads its own boxes and nothing else."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn

from meshwright.errors import InputError, list_names
from meshwright.runtime.shards import Box, Shard
from meshwright.weights.lazy import LazyTensor
from meshwright.weights.mappers import Tensors

Shapes = Mapping[str, tuple[int, ...]]


def check_fit(
    origin: str,
    tensors: Tensors,
    shapes: Shapes,
    optional: Collection[str] = (),
    unused: Collection[str] = (),
) -> dict[str, LazyTensor]:
    """The tensors that the model has. Lists by name those that are missing, extra or misshapen.

    `shapes` describes the whole model, of which this rank may hold some stages only. The tensors may lack
    those that match `optional` and add those that match `unused`.
    """
    shared = {name: tensor for name, tensor in tensors.items() if name in shapes}
    problems = {
        "missing": _except(shapes.keys() - shared.keys(), optional),
        "not in the model": _except(tensors.keys() - shared.keys(), unused),
        "misshapen": [
            f"{name} is {list(tensor.shape)} for the model's {list(shapes[name])}"
            for name, tensor in shared.items()
            if tensor.shape != tuple(shapes[name])
        ],
    }
    if lines := [f"  {kind}: {list_names(names)}" for kind, names in problems.items() if names]:
        raise InputError("\n".join([f"The weights of {origin} do not fit the model.", *lines]))
    return shared


@torch.no_grad()
def fill(shards: Sequence[Shard], tensors: Tensors) -> set[str]:
    found = [shard for shard in shards if shard.name in tensors]
    for shard in found:
        tensor = tensors[shard.name]
        if shard.local.is_floating_point() and not tensor.dtype.is_floating_point:
            raise InputError(f"{shard.name} is quantized ({tensor.dtype}); use the unquantized model.")
        if shard.local.numel():
            shard.local.copy_(tensor.read(shard.box))
    return {shard.name for shard in found}


def saved_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """What a model's files hold: parameters and persistent buffers, a tied weight under its first name."""
    aliases = tied_names(model)
    return {name: tuple(value.shape) for name, value in model.state_dict().items() if name not in aliases}


def tied_names(model: nn.Module) -> dict[str, str]:
    """From each later name of a tied weight to its first."""
    first = {id(weight): name for name, weight in model.named_parameters()}
    weights = model.named_parameters(remove_duplicate=False)
    return {name: first[id(weight)] for name, weight in weights if first[id(weight)] != name}


def tie(origin: str, tensors: Tensors, aliases: Mapping[str, str]) -> dict[str, LazyTensor]:
    """Keep each tied weight once. `aliases` maps its other names to its own; a file may use any or all."""
    result = dict(tensors)
    for alias, name in aliases.items():
        if (copy := result.pop(alias, None)) and not _same_start(result.setdefault(name, copy), copy):
            raise InputError(
                f"{origin} has different weights for {name} and {alias}, which its config ties; "
                "set model.config.tie_word_embeddings=false."
            )
    return result


def _same_start(first: LazyTensor, second: LazyTensor) -> bool:
    corner = Box.whole(tuple(min(length, 256) for length in first.shape))
    return first.shape == second.shape and torch.equal(first.read(corner), second.read(corner))


def _except(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    return [name for name in names if not any(fnmatchcase(name, pattern) for pattern in patterns)]
