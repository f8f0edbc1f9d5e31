"""Matrix products: through oneDNN, and summed in float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshwright.runtime import private

Matmul = Callable[[Tensor, Tensor], Tensor]
OPERATORS = (
    "nf4_product",
    "mm",
    "addmm",
    "matmul",
    "_scaled_mm",
    "_scaled_mm_v2",
    "_grouped_mm",
    "grouped",
    "convolution",
)
"""The names under which the dispatcher sees products."""
_SMALL = 1 << 22  # Multiplications below which oneDNN's set-up costs more than it saves.


def plain_onednn_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for use inside another operator. Elsewhere use `onednn_matmul`, which can be traced."""
    if a.dtype != torch.float32 or a.numel() * b.shape[1] < _SMALL:
        return a @ b
    if not (b.is_contiguous() or b.T.is_contiguous()):  # oneDNN takes a very slow path for other strides.
        b = b.contiguous()
    if a.T.is_contiguous() and not a.is_contiguous():
        return private.onednn_weight_gradient(a.T, b.contiguous())
    return private.onednn_linear(a.contiguous(), b.T)


_library = torch.library.Library("meshwright", "FRAGMENT")
_library.define("matmul(Tensor a, Tensor b) -> Tensor")
_library.impl("matmul", plain_onednn_matmul, "CPU")
torch.library.register_fake(
    "meshwright::matmul", lambda a, b: a.new_empty(a.shape[0], b.shape[1]), lib=_library
)


def onednn_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for matrices, without autograd."""
    return torch.ops.meshwright.matmul(a, b)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return onednn_matmul(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        return (
            onednn_matmul(grad, weight) if ctx.needs_input_grad[0] else None,
            onednn_matmul(grad.T, x) if ctx.needs_input_grad[1] else None,
        )


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` for `[tokens, features]`."""
    return _OneDnnLinear.apply(x, weight)


def linear_plus(x: Tensor, weight: Tensor, extra: Tensor) -> Tensor:
    """`F.linear(x, weight) + extra`, rounded once.

    Added to a product that is already in bfloat16, an `extra` below 1/512 of it would always be rounded away,
    and with it much of what an adapter has learned in its first steps.
    """
    total = torch.addmm(extra.reshape(-1, len(weight)), x.reshape(-1, weight.shape[1]), weight.T)
    return total.view(extra.shape)


def float32_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, not rounded to their dtype."""
    return a.float() @ b.float()


def half_to_float32_product(a: Tensor, b: Tensor) -> Tensor:
    """`float32_product` for half precision on CUDA, where cuBLAS needs no copies for it."""
    return torch.mm(a, b, out_dtype=torch.float32)


def add_product(total: Tensor | None, a: Tensor, b: Tensor, matmul: Matmul = torch.mm) -> Tensor:
    """`total + a @ b` in float32, in place. None stands for zeros."""
    if total is None:
        return matmul(a, b).float()
    is_plain = matmul is torch.mm and a.dtype == torch.float32
    return total.addmm_(a, b) if is_plain else total.add_(matmul(a, b))


def add_half_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """`add_product` for half precision on CUDA, where cuBLAS writes float32 with no rounded copy between."""
    if total is None:
        return half_to_float32_product(a, b)
    return torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
