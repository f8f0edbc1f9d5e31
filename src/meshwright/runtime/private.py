"""Every use of torch's private API, so that a new torch release is checked in one place."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

tree_map = _pytree.tree_map
tree_leaves = _pytree.tree_leaves


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, function, tree)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own shard without the autograd node of `to_local`; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def foreach_mul_(tensors: list[torch.Tensor], factor: float) -> None:
    torch._foreach_mul_(tensors, factor)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T` by oneDNN, which plain float32 products never reach."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def cpu_flash_forward(*args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*args, **kwargs)


def cpu_flash_backward(*args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*args, **kwargs)


def allow_repeated_compiled_backward() -> None:
    """Zero-bubble schedules run a compiled backward twice, which donated buffers forbid."""
    import torch._functorch.config as config

    config.donated_buffer = False


def set_grad_scale(optimizer: torch.optim.Optimizer, divisor: torch.Tensor) -> None:
    """Have a fused optimizer divide the gradients as it reads them, as `GradScaler` does."""
    optimizer.grad_scale = divisor  # type: ignore[attr-defined]
