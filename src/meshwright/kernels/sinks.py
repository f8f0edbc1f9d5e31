"""Attention with sinks (arXiv:2508.10925), on top of any kernel that returns its log-sum-exp.

A sink is one more score for each head, with a value of zero. It scales the kernel's output and adds to its
log-sum-exp. Given those two, the kernel's own backward computes the right gradients.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshwright.kernels import attention, blockwise
from meshwright.kernels.attention import Spans
from meshwright.runtime import private


@dataclass(frozen=True)
class Passes:
    """A kernel's two passes, without autograd."""

    forward: Callable[..., tuple[Tensor, Tensor]]
    """From q, k, v, the spans and the window to the output and its log-sum-exp [tokens, heads]."""
    backward: Callable[..., tuple[Tensor, Tensor, Tensor]]
    """From the output's gradient, a list of those five tensors, the spans and the window."""

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, spans: Spans, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        return _Attention.apply(q, k, v, sinks, *spans, window, self)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *rest: Any) -> Tensor:
        q_bounds, k_bounds, ctx.longest, ctx.window, ctx.passes = rest
        out, log_sums = ctx.passes.forward(q, k, v, Spans(q_bounds, k_bounds, ctx.longest), ctx.window)
        if sinks is not None:
            with_sinks = torch.logaddexp(log_sums, sinks.float())
            out, log_sums = (out * (log_sums - with_sinks).exp()[..., None]).to(out.dtype), with_sinks
        ctx.save_for_backward(q, k, v, out, log_sums, sinks, q_bounds, k_bounds)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sums, sinks, q_bounds, k_bounds = ctx.saved_tensors
        spans, by_sinks = Spans(q_bounds, k_bounds, ctx.longest), None
        grads = ctx.passes.backward(grad.contiguous(), [q, k, v, out, log_sums], spans, ctx.window)
        if sinks is not None:
            by_sinks = -((sinks - log_sums).exp() * (grad.float() * out).sum(-1)).sum(0).to(sinks.dtype)
        return *grads, by_sinks, *[None] * 5


def _with_bounds(operator: Callable[..., Any], *args: Any, more: tuple[Any, ...] = ()) -> Any:
    *tensors, spans, window = args
    return operator(*tensors, spans.q, spans.k, window, *more)


def blockwise_passes(cap: float | None = None) -> Passes:
    return Passes(
        partial(_with_bounds, blockwise.forward, more=(cap,)),
        partial(_with_bounds, blockwise.backward, more=(cap,)),
    )


def _flash_forward(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, window: int | None
) -> tuple[Tensor, Tensor]:
    if not attention.flash_takes(q):
        return blockwise.forward(q, k, v, spans.q, spans.k, window, None)
    out, log_sums = private.flash_forward(q, k, v, *spans, attention.flash_reach(window))
    return out, log_sums.T


def _flash_backward(
    grad: Tensor, saved: list[Tensor], spans: Spans, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    if not attention.flash_takes(grad):
        return blockwise.backward(grad, saved, spans.q, spans.k, window, None)
    tensors = [*saved[:3], saved[3].contiguous(), saved[4].T.contiguous()]
    return private.flash_backward(grad, tensors, *spans, attention.flash_reach(window))


CPU_PASSES = Passes(
    partial(_with_bounds, attention.cpu_forward), partial(_with_bounds, attention.cpu_backward)
)
FLASH_PASSES = Passes(_flash_forward, _flash_backward)
