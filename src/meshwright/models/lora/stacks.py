"""Adapters on a stack of experts: one pair of matrices for each expert, as PEFT has them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meshwright.kernels.grouped import Grouped


class Stack(NamedTuple):
    """What an adapter is added to: one weight, or the gate's and the up projection's side by side."""

    parts: tuple[str, ...]
    experts: int
    outputs: int
    inputs: int


def stacks_of(module: nn.Module) -> dict[str, Stack]:
    """The stacks of a module of experts, under the names that Transformers gives them."""
    shapes = {name: w.shape for name, w in module.named_parameters(recurse=False) if w.ndim == 3}
    if not (hasattr(module, "is_transposed") and "down_proj" in shapes):
        return {}
    parts: dict[str, tuple[str, ...]] = {name: (name,) for name in shapes}
    if "gate_proj" in shapes:
        parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    stacks = {}
    for name, members in parts.items():
        experts, *sides = shapes[members[0]]
        outputs, inputs = reversed(sides) if module.is_transposed else sides
        stacks[name] = Stack(members, experts, outputs * len(members), inputs)
    return stacks


class StackAdapter(nn.Module):
    def __init__(self, stack: Stack, rank: int, scale: float, like: Tensor) -> None:
        super().__init__()
        self.stack, self.scale = stack, scale
        self.lora_A: Any = nn.Module()
        self.lora_B: Any = nn.Module()
        self.lora_A.weight = nn.Parameter(like.new_empty(stack.experts, rank, stack.inputs))
        self.lora_B.weight = nn.Parameter(like.new_empty(stack.experts, stack.outputs, rank))

    def forward(self, x: Tensor, ends: Tensor, grouped: Grouped) -> Tensor:
        return grouped(grouped(x, self.lora_A.weight, ends) * self.scale, self.lora_B.weight, ends)


def adapt_stack(module: Any, name: str, rank: int, scale: float) -> None:
    if not hasattr(module, "adapters"):
        module.adapters = nn.ModuleDict()
    module.adapters[name] = StackAdapter(stacks_of(module)[name], rank, scale, module.down_proj)


def adapters_of(module: Any) -> dict[str, Any]:
    """The adapters of a module of experts, by stack."""
    return dict(getattr(module, "adapters", {})) if getattr(module, "runs_adapters", False) else {}


def stack_term(module: Any, name: str, x: Tensor, ends: Tensor, grouped: Grouped) -> Tensor | None:
    """What the adapter of this stack adds to its product, if it has one."""
    adapters = getattr(module, "adapters", None)
    return adapters[name](x, ends, grouped) if adapters is not None and name in adapters else None


def to_peft(tensor: Tensor, is_down: bool) -> Tensor:
    """PEFT keeps the experts' matrices as one: [experts × rank, inputs], and [outputs, rank × experts]."""
    return tensor.flatten(0, 1) if is_down else tensor.permute(1, 2, 0).flatten(1)


def from_peft(tensor: Tensor, is_down: bool, experts: int) -> Tensor:
    if is_down:
        return tensor.unflatten(0, (experts, -1))
    return torch.movedim(tensor.unflatten(1, (-1, experts)), 2, 0)
