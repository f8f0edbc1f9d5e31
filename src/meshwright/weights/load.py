"""Filling this rank's shards from a source. Each rank reads its own boxes and nothing else."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from meshwright.errors import InputError
from meshwright.runtime.shards import Box, Shard
from meshwright.weights.lazy import LazyTensor
from meshwright.weights.mappers import Tensors

_ROWS = 4096


@torch.no_grad()
def fill(shards: Sequence[Shard], tensors: Tensors) -> set[str]:
    """Fill each shard for which there is a tensor, and return their names."""
    found = [shard for shard in shards if shard.name in tensors]
    for shard in found:
        tensor = tensors[shard.name]
        if shard.local.is_floating_point() and not (
            tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1
        ):
            raise InputError(f"{shard.name} is quantized ({tensor.dtype}); use the unquantized model.")
        if shard.local.numel():
            shard.local.copy_(tensor.read(shard.box))
    return {shard.name for shard in found}


def saved_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """The shapes in a model's files: parameters and persistent buffers, and a tied weight only once."""
    aliases = tied_names(model)
    return {name: tuple(value.shape) for name, value in model.state_dict().items() if name not in aliases}


def tied_names(model: nn.Module) -> dict[str, str]:
    """Map each later name of a tied weight to its first name."""
    first = {id(weight): name for name, weight in model.named_parameters()}
    weights = model.named_parameters(remove_duplicate=False)
    return {name: first[id(weight)] for name, weight in weights if first[id(weight)] != name}


def tie(origin: str, tensors: Tensors, aliases: Mapping[str, str]) -> dict[str, LazyTensor]:
    """Keep each tied weight once. `aliases` maps its other names to its own; a file may use any or all."""
    result = dict(tensors)
    for alias, name in aliases.items():
        if (copy := result.pop(alias, None)) and not are_equal(result.setdefault(name, copy), copy):
            raise InputError(
                f"{origin} has different weights for {name} and {alias}, which its config ties; "
                "set model.config.tie_word_embeddings=false."
            )
    return result


def are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    """Compare a few rows at a time, since every rank does this and an embedding is large."""
    if first.shape != second.shape or not first.shape:
        return first.shape == second.shape and torch.equal(first.whole(), second.whole())
    rows, rest = first.shape[0], first.shape[1:]
    boxes = (Box((top, *[0] * len(rest)), (min(_ROWS, rows - top), *rest)) for top in range(0, rows, _ROWS))
    return all(torch.equal(first.read(box), second.read(box)) for box in boxes)
