"""Adding adapters to the weights that they adapt."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.errors import InputError
from meshwright.models.lora.layers import Adapted, is_transposed
from meshwright.models.lora.names import DOWN, TOKENS, UP, is_adapter
from meshwright.models.lora.stacks import adapters_of
from meshwright.models.lora.tokens import has_trained_rows
from meshwright.runtime.shards import Box
from meshwright.weights.lazy import LazyTensor
from meshwright.weights.load import tied_names
from meshwright.weights.mappers import Tensors


def merge_adapters(tensors: Tensors, model: nn.Module) -> dict[str, LazyTensor]:
    """The tensors of an adapted model as those of a plain one that computes the same, in float32."""
    merged = {name: tensor for name, tensor in tensors.items() if not is_adapter(name)}
    aliases = tied_names(model)

    def add(key: str, change: Any) -> None:
        base = merged[key]
        merged[key] = LazyTensor(base.shape, torch.float32, partial(_changed, base, change))

    def product(name: str, scale: float, transposed: bool, part: int = 0, parts: int = 1) -> Tensor:
        up = tensors[name + UP].whole().float().chunk(parts, -2)[part]
        delta = up @ tensors[name + DOWN].whole().float() * scale
        return delta.mT if transposed else delta

    def rows(name: str, table: Any) -> Tensor:
        ids, added = torch.tensor(table.token_ids), tensors[name + TOKENS].whole().float()
        return torch.zeros(table.weight.shape).index_copy_(0, ids, added)

    module: Any
    for name, module in model.named_modules():
        key = f"{name}.weight"
        if isinstance(module, Adapted):
            if key in aliases or key in aliases.values():
                raise InputError(
                    f"{key} is tied to another weight, which merging its adapter would change too."
                )
            add(key, partial(product, name, module.lora_scale, is_transposed(module)))
        if has_trained_rows(module):
            add(aliases.get(key, key), partial(rows, name, module))
        for stack, adapter in adapters_of(module).items():
            for index, part in enumerate(adapter.stack.parts):
                how = adapter.scale, module.is_transposed, index, len(adapter.stack.parts)
                add(f"{name}.{part}", partial(product, f"{name}.adapters.{stack}", *how))
    return merged


def _changed(base: LazyTensor, change: Any, box: Box) -> Tensor:
    return base.read(box) + change()[box.slices]
