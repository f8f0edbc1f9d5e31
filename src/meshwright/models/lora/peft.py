"""An adapted model's trained tensors under PEFT's keys and in its shapes, in both directions."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meshwright.models.lora.layers import Adapted
from meshwright.models.lora.names import DOWN, TOKENS, UP
from meshwright.models.lora.stacks import adapters_of, from_peft, stacks_of, to_peft
from meshwright.models.lora.tokens import has_trained_rows
from meshwright.runtime.shards import Box
from meshwright.weights.lazy import LazyTensor
from meshwright.weights.load import tied_names
from meshwright.weights.mappers import Tensors

PREFIX, ROWS = "base_model.model.", ".token_adapter.trainable_tokens_delta"


class PeftTensor(NamedTuple):
    """One tensor of PEFT's file."""

    name: str
    """The model's own name for it."""
    shape: tuple[int, ...]
    """Its shape in the file."""
    export: Callable[..., Tensor] = lambda tensor, base: tensor
    """It takes the tensor, and as `base` the tensors of the base model."""
    load: Callable[[Tensor], Tensor] = lambda tensor: tensor


def peft_tensors(
    model: nn.Module, rename: Callable[[str], str], omitted_ties: Mapping[str, str]
) -> dict[str, PeftTensor]:
    """The adapters by PEFT's key. `rename` gives a module's name in the class that PEFT wraps."""
    found, aliases = {}, {**tied_names(model), **omitted_ties}
    module: Any
    for name, module in model.named_modules():
        key = PREFIX + rename(name)
        if isinstance(module, Adapted):
            for ending in (DOWN, UP):
                found[key + ending] = PeftTensor(
                    name + ending, tuple(model.get_parameter(name + ending).shape)
                )
        if has_trained_rows(module):
            weight = aliases.get(f"{name}.weight", f"{name}.weight")
            export = partial(_with_rows, weight, module.token_ids)
            tensor = PeftTensor(name + TOKENS, tuple(module.lora_tokens.shape), export)
            found[PREFIX + rename(weight.removesuffix(".weight")) + ROWS] = tensor  # Once, if it is tied.
        stacks = [stack for stack in stacks_of(module) if stack in adapters_of(module)]
        for depth, stack in enumerate(reversed(stacks)):  # PEFT wraps the module once for each, in turn.
            for ending in (DOWN, UP):
                ours = f"{name}.adapters.{stack}{ending}"
                found[key + ".base_layer" * depth + ending] = _of_stack(ours, model.get_parameter(ours))
    return found


def _of_stack(name: str, weight: Tensor) -> PeftTensor:
    is_down = name.endswith(DOWN)
    return PeftTensor(
        name,
        tuple(to_peft(weight, is_down).shape),
        lambda tensor, base: to_peft(tensor, is_down),
        lambda tensor: from_peft(tensor, is_down, len(weight)),
    )


def _with_rows(weight: str, ids: list[int], tensor: Tensor, base: Tensors) -> Tensor:
    """PEFT stores the rows themselves, and the model what is added to them."""
    table = base[weight]
    span = table.read(Box((ids[0], 0), (ids[-1] + 1 - ids[0], table.shape[1])))
    return tensor.float() + span[torch.tensor(ids) - ids[0]].float()


def converted(tensor: LazyTensor, shape: tuple[int, ...], change: Callable[[Tensor], Tensor]) -> LazyTensor:
    """A `change` of a whole tensor, in float32. Adapters are small."""
    return LazyTensor(shape, torch.float32, lambda box: change(tensor.whole().float())[box.slices])
