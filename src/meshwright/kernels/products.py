"""Matrix products through oneDNN, and grouped products for experts."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.runtime import private

Matmul = Callable[[Tensor, Tensor], Tensor]
_SMALL = 1 << 22  # Multiplications below which oneDNN's set-up costs more than it saves.


def _onednn_matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != torch.float32 or a.numel() * b.shape[1] < _SMALL:
        return a @ b
    if not (b.is_contiguous() or b.T.is_contiguous()):  # oneDNN takes a very slow path for other strides.
        b = b.contiguous()
    if a.T.is_contiguous() and not a.is_contiguous():
        return private.onednn_weight_gradient(a.T, b.contiguous())
    return private.onednn_linear(a.contiguous(), b.T)


_library = torch.library.Library("meshwright", "FRAGMENT")
_library.define("matmul(Tensor a, Tensor b) -> Tensor")
_library.impl("matmul", _onednn_matmul, "CPU")
torch.library.register_fake(
    "meshwright::matmul", lambda a, b: a.new_empty(a.shape[0], b.shape[1]), lib=_library
)


def onednn_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for matrices, without autograd."""
    return torch.ops.meshwright.matmul(a, b)


class _Linear(torch.autograd.Function):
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
    return _Linear.apply(x, weight)


def _groups(ends: Tensor) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))


def _padded(rows: Tensor) -> Tensor:
    """oneDNN builds a kernel for each new size, so a group's length is rounded up."""
    extra = -len(rows) % 32 if len(rows) > 32 else 0
    return F.pad(rows, (0, 0, 0, extra)) if extra else rows


@torch.library.custom_op("meshwright::grouped", mutates_args=())
def _grouped(x: Tensor, weights: Tensor, ends: Tensor, onednn: bool) -> Tensor:
    out = x.new_empty(len(x), weights.shape[1])
    for group, weight in zip(_groups(ends), weights, strict=True):
        if onednn:
            out[group] = _onednn_matmul(_padded(x[group]), weight.T)[: group.stop - group.start]
        else:
            torch.mm(x[group], weight.T, out=out[group])
    return out


@torch.library.custom_op("meshwright::grouped_weight_gradient", mutates_args=())
def _grouped_weight_gradient(grad: Tensor, x: Tensor, ends: Tensor, onednn: bool) -> Tensor:
    out = x.new_empty(len(ends), grad.shape[1], x.shape[1])
    for index, group in enumerate(_groups(ends)):
        if onednn:
            out[index] = _onednn_matmul(_padded(grad[group]).T, _padded(x[group]))
        else:
            torch.mm(grad[group].T, x[group], out=out[index])
    return out


def _save_grouped(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.onednn = inputs[3]


def _grouped_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weights, ends), grad = ctx.saved_tensors, grad.contiguous()
    grad_x = _grouped(grad, weights.mT, ends, ctx.onednn) if ctx.needs_input_grad[0] else None
    grad_weights = _grouped_weight_gradient(grad, x, ends, ctx.onednn) if ctx.needs_input_grad[1] else None
    return grad_x, grad_weights, None, None


_grouped.register_autograd(_grouped_backward, setup_context=_save_grouped)
_grouped.register_fake(lambda x, weights, *_: x.new_empty(x.shape[0], weights.shape[1]))
_grouped_weight_gradient.register_fake(lambda g, x, ends, _: x.new_empty(len(ends), g.shape[1], x.shape[1]))


def looped_linear(x: Tensor, weights: Tensor, ends: Tensor, onednn: bool = False) -> Tensor:
    """`grouped_linear` one group at a time. Unlike torch's, it compiles in float32 and can use oneDNN."""
    return _grouped(x, weights, ends, onednn)


def grouped_linear(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Rows `ends[i - 1]:ends[i]` of `x` times `weights[i].T`. `ends` is int32 and ends at `len(x)`."""
    multiple = 16 // x.element_size()  # `grouped_mm` wants strides in multiples of 16 bytes.
    extra_out, extra_in = -weights.shape[1] % multiple, -weights.shape[2] % multiple
    if extra_out or extra_in:
        x, weights = F.pad(x, (0, extra_in)), F.pad(weights, (0, extra_in, 0, extra_out))
    out = F.grouped_mm(x, weights.transpose(1, 2), offs=ends)
    return out[:, :-extra_out] if extra_out else out
