"""The experts' products: rows `ends[i - 1]:ends[i]` of `x` times `weights[i].T`."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.kernels.products import plain_onednn_matmul
from meshwright.runtime.transfer import upload


@dataclass(frozen=True)
class Grouped:
    product: Callable[[Tensor, Tensor, Tensor], Tensor]
    """Of `x`, `weights` and `ends`, without autograd."""
    weight_gradient: Callable[..., Tensor]
    """Of the output's gradient, `x`, `ends` and `may_be_empty`, which is false if every group has rows."""
    loops: bool
    """Whether the host goes through the groups, and so needs their sizes."""

    def ends_of(self, counts: Tensor, device: torch.device) -> Tensor:
        """The `ends` of groups of these sizes, where the kernels want them. A loop reads them once, here."""
        ends = counts.cumsum(0, dtype=torch.int32)
        if self.loops:
            return ends.cpu()
        return ends if ends.device == device else upload(ends, device)

    def __call__(self, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        return _GroupedLinear.apply(x, weights, ends, self)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, ends: Tensor, kernel: Grouped) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weights, ends)
        ctx.kernel = kernel
        return kernel.product(x, weights, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights, ends), grad, kernel = ctx.saved_tensors, grad.contiguous(), ctx.kernel
        return (
            kernel.product(grad, weights.mT, ends) if ctx.needs_input_grad[0] else None,
            kernel.weight_gradient(grad, x, ends, may_be_empty=True) if ctx.needs_input_grad[1] else None,
            None,
            None,
        )


def _aligned(tensor: Tensor, dims: int) -> Tensor:
    """`grouped_mm` wants strides in multiples of 16 bytes, so the last `dims` are padded with zeros."""
    extras = [-size % (16 // tensor.element_size()) for size in tensor.shape[: -dims - 1 : -1]]
    return F.pad(tensor, [side for extra in extras for side in (0, extra)]) if any(extras) else tensor


def _grouped_mm(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    if not len(x):  # A rank's experts may get no rows at all.
        return x.new_empty(0, weights.shape[1])
    out = F.grouped_mm(_aligned(x, 1), _aligned(weights, 2).mT, offs=ends)
    return out[:, : weights.shape[1]].contiguous()


def _grouped_mm_weight_gradient(grad: Tensor, x: Tensor, ends: Tensor, may_be_empty: bool) -> Tensor:
    if not len(x):
        return x.new_zeros(len(ends), grad.shape[1], x.shape[1])
    out = F.grouped_mm(_aligned(grad.contiguous(), 1).T, _aligned(x, 1), offs=ends)
    out = out[:, : grad.shape[1], : x.shape[1]].contiguous()
    if may_be_empty:  # Some GPUs leave garbage for a group without rows (pytorch/pytorch#172439).
        out.masked_fill_((ends == F.pad(ends[:-1], (1, 0)))[:, None, None], 0)
    return out


GROUPED_MM = Grouped(_grouped_mm, _grouped_mm_weight_gradient, loops=False)


def looped(onednn: bool = False) -> Grouped:
    """One group at a time, on any device. Unlike torch's loop, it compiles in float32 and can use oneDNN."""

    def weight_gradient(grad: Tensor, x: Tensor, ends: Tensor, may_be_empty: bool) -> Tensor:
        return _looped_weight_gradient(grad.contiguous(), x, ends, onednn)

    return Grouped(partial(_looped, onednn=onednn), weight_gradient, loops=True)


def _groups(ends: Tensor) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))


def _padded(rows: Tensor) -> Tensor:
    """oneDNN builds a kernel for each new size, so a group's length is rounded up."""
    extra = -len(rows) % 32 if len(rows) > 32 else 0
    return F.pad(rows, (0, 0, 0, extra)) if extra else rows


@torch.library.custom_op("meshwright::grouped", mutates_args=())
def _looped(x: Tensor, weights: Tensor, ends: Tensor, onednn: bool) -> Tensor:
    out = x.new_empty(len(x), weights.shape[1])
    for group, weight in zip(_groups(ends), weights, strict=True):
        if onednn:
            out[group] = plain_onednn_matmul(_padded(x[group]), weight.T)[: group.stop - group.start]
        else:
            torch.mm(x[group], weight.T, out=out[group])
    return out


@torch.library.custom_op("meshwright::grouped_weight_gradient", mutates_args=())
def _looped_weight_gradient(grad: Tensor, x: Tensor, ends: Tensor, onednn: bool) -> Tensor:
    out = x.new_empty(len(ends), grad.shape[1], x.shape[1])
    for index, group in enumerate(_groups(ends)):
        if onednn:
            out[index] = plain_onednn_matmul(_padded(grad[group]).T, _padded(x[group]))
        else:
            torch.mm(grad[group].T, x[group], out=out[index])
    return out


_looped.register_fake(lambda x, weights, *_, **__: x.new_empty(x.shape[0], weights.shape[1]))
_looped_weight_gradient.register_fake(
    lambda g, x, ends, _: x.new_empty(ends.shape[0], g.shape[1], x.shape[1])
)
