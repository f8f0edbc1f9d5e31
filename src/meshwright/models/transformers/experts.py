"""Zero gradients for the experts of a Transformers model that got no token.

Transformers runs experts through `grouped_mm`, which on some GPUs leaves garbage in the weight gradient of a
group without rows (pytorch/pytorch#172439).
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn


def guard_unused_experts(model: nn.Module) -> None:
    for module in model.modules():
        # Transformers' experts interface gives these attributes to the modules that it serves.
        if hasattr(module, "has_gate") and hasattr(module, "is_transposed"):
            module.forward = MethodType(_guarded_forward, module)


def _guarded_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, *args: Any, **kwargs: Any
) -> Any:
    stacked = {name: weight for name, weight in experts.named_parameters(recurse=False) if weight.ndim == 3}
    numbers = torch.arange(experts.num_experts, device=top_k_index.device)
    is_used = (numbers[:, None] == top_k_index.flatten()).any(1)
    guarded = {name: _ZeroUnused.apply(weight, is_used[: len(weight)]) for name, weight in stacked.items()}
    return type(experts).forward(_WithWeights(experts, guarded), hidden_states, top_k_index, *args, **kwargs)


class _WithWeights:
    """A view of a module in which some weights are replaced."""

    def __init__(self, module: nn.Module, weights: dict[str, Any]) -> None:
        self._module, self._weights = module, weights

    def __getattr__(self, name: str) -> Any:
        return self._weights[name] if name in self._weights else getattr(self._module, name)


class _ZeroUnused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, is_used: Tensor) -> Tensor:
        ctx.save_for_backward(is_used)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.where(ctx.saved_tensors[0][:, None, None], grad, 0), None
