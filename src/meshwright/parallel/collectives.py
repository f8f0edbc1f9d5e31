"""Collectives that autograd can pass through, and the one rule that makes every layout right.

The rule: the objective is the sum of the losses of all ranks, and the backward of each collective is its
exact adjoint. A rank's gradient is then always its *part* of the true one, so every weight's gradient is
summed over all ranks that hold a copy, whatever the weight and however the layer is split. Ranks along tp
and cp each compute the same loss, which the step's one division undoes.

Megatron (arXiv:1909.08053, arXiv:2205.05198) sends the same bytes, but completes the gradient at each
layer's input, and so must know for each replicated weight whether its gradient is partial.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshwright.runtime.mesh import Axis

# torch 2.11 has only the older names, which later releases warn of.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _sum(x: Tensor, axis: Axis) -> Tensor:
    out = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(out, group=axis.group)
    return out


def _gather(x: Tensor, axis: Axis) -> Tensor:
    out = x.new_empty(x.shape[0] * axis.size, *x.shape[1:])
    _all_gather(out, x.contiguous(), group=axis.group)
    return out


def _scatter(x: Tensor, axis: Axis) -> Tensor:
    out = x.new_empty(x.shape[0] // axis.size, *x.shape[1:])
    _reduce_scatter(out, x.contiguous(), group=axis.group)
    return out


def _exchange(x: Tensor, axis: Axis, send: Sequence[int], receive: Sequence[int]) -> Tensor:
    out = x.new_empty(sum(receive), *x.shape[1:])
    dist.all_to_all_single(out, x.contiguous(), list(receive), list(send), group=axis.group)
    return out


class _WithAdjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, collective: Any, adjoint: Any, axis: Axis, *sizes: Any) -> Tensor:
        ctx.adjoint, ctx.axis, ctx.sizes = adjoint, axis, sizes
        return collective(x, axis, *sizes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.adjoint(grad, ctx.axis, *ctx.sizes[::-1]), *[None] * (3 + len(ctx.sizes))


def sum_over(x: Tensor, axis: Axis) -> Tensor:
    """The sum of every rank's `x`, on every rank."""
    return x if axis.size == 1 else _WithAdjoint.apply(x, _sum, _sum, axis)


def gather_over(x: Tensor, axis: Axis) -> Tensor:
    """Every rank's `x`, all of one shape, joined on dim 0."""
    return x if axis.size == 1 else _WithAdjoint.apply(x, _gather, _scatter, axis)


def scatter_sum_over(x: Tensor, axis: Axis) -> Tensor:
    """This rank's equal share, on dim 0, of the sum of every rank's `x`."""
    return x if axis.size == 1 else _WithAdjoint.apply(x, _scatter, _gather, axis)


def exchange_over(x: Tensor, axis: Axis, send: Sequence[int], receive: Sequence[int]) -> Tensor:
    """All-to-all on dim 0: `send[i]` rows go to rank i, and `receive[i]` rows come from it."""
    return _WithAdjoint.apply(x, _exchange, _exchange, axis, send, receive)
