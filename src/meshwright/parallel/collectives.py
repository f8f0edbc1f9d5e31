"""Collectives that autograd can pass through, and the one rule that makes every layout right.

The rule: the objective is the sum of the losses of all ranks, and the backward of each collective is its
exact adjoint. A rank's gradient is then always its *part* of the true one, so every weight's gradient is
summed over all ranks that hold a copy, whatever the weight and however the layer is split. Ranks along tp
and cp each compute the same loss, which the step's one division undoes.

Megatron (arXiv:1909.08053, arXiv:2205.05198) sends the same bytes, but completes the gradient at each
layer's input, and so must know for each replicated weight whether its gradient is partial.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright.runtime import private
from meshwright.runtime.mesh import Axis


@dataclass(frozen=True)
class Pending:
    """A collective that has started. What is computed before `wait` runs beside it.

    Backward goes through the same lines in reverse, so there the adjoint starts at `wait`, and the backward
    of what lay in between runs beside it too.
    """

    x: Tensor
    result: Tensor | None = None
    """The collective's output, which must not be read before `wait`. None on an axis of one rank."""
    adjoint: tuple[Any, ...] = ()
    """The function that starts the adjoint, and its arguments after the gradient."""

    def wait(self) -> Tensor:
        return self.x if self.result is None else _WaitForCollective.apply(self.x, self.result, *self.adjoint)


class _StartCollective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, started: Tensor) -> Tensor:
        return private.wait_for(started)


class _WaitForCollective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, result: Tensor, adjoint: Any, axis: Axis, *sizes: Any) -> Tensor:
        ctx.adjoint, ctx.axis, ctx.sizes = adjoint, axis, sizes
        return private.wait_for(result).detach()  # An input that is returned as it is may not be changed.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        started = ctx.adjoint(grad.contiguous(), ctx.axis.group, *ctx.sizes)
        return started, *[None] * (3 + len(ctx.sizes))


_Collective = Callable[..., Tensor]


def _start(x: Tensor, axis: Axis, collective: _Collective, adjoint: _Collective, *sizes: Any) -> Pending:
    if axis.size == 1:
        return Pending(x)
    result = collective(x.detach().contiguous(), axis.group, *sizes)
    return Pending(_StartCollective.apply(x), result, (adjoint, axis, *sizes[::-1]))


def start_sum(x: Tensor, axis: Axis) -> Pending:
    return _start(x, axis, private.all_reduce, private.all_reduce)


def start_gather(x: Tensor, axis: Axis) -> Pending:
    return _start(x, axis, private.all_gather, private.reduce_scatter)


def start_scatter_sum(x: Tensor, axis: Axis) -> Pending:
    return _start(x, axis, private.reduce_scatter, private.all_gather)


def start_exchange(x: Tensor, axis: Axis, send: Sequence[int], receive: Sequence[int]) -> Pending:
    return _start(x, axis, private.all_to_all, private.all_to_all, list(send), list(receive))


def sum_over(x: Tensor, axis: Axis) -> Tensor:
    """The sum of every rank's `x`, on every rank."""
    return start_sum(x, axis).wait()


def gather_over(x: Tensor, axis: Axis) -> Tensor:
    """Every rank's `x`, all of one shape, joined on dim 0."""
    return start_gather(x, axis).wait()


def scatter_sum_over(x: Tensor, axis: Axis) -> Tensor:
    """This rank's equal share, on dim 0, of the sum of every rank's `x`."""
    return start_scatter_sum(x, axis).wait()


def exchange_over(x: Tensor, axis: Axis, send: Sequence[int], receive: Sequence[int]) -> Tensor:
    """All-to-all on dim 0: `send[i]` rows go to rank i, and `receive[i]` rows come from it."""
    return start_exchange(x, axis, send, receive).wait()
