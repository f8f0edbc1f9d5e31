"""The output layer and a loss in one, a chunk of tokens at a time, so that all logits never exist.

The vocabulary may be split over an axis. A rank's loss is then its part of the whole, and its gradient that
of the whole loss by its own logits.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.config.task import Divergence
from meshwright.kernels.choose import Kernels
from meshwright.kernels.divergence import divergence
from meshwright.parallel.collectives import gather_over, sum_over
from meshwright.runtime.mesh import Axis
from meshwright.runtime.private import map_tensors

IGNORED = -100


class OutputLayer(NamedTuple):
    """The logits are `cap * tanh((hidden @ weight.T + bias) / cap)`, without the parts that are None."""

    weight: Tensor
    bias: Tensor | None = None
    cap: float | None = None

    def logits(self, hidden: Tensor, linear: Callable[[Tensor, Tensor], Tensor] = F.linear) -> Tensor:
        logits = linear(hidden, self.weight)
        logits = logits if self.bias is None else logits + self.bias
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap

    def rows(self, start: int, stop: int) -> "OutputLayer":
        """The layer for a part of its vocabulary."""
        if (start, stop) == (0, len(self.weight)):
            return self
        return OutputLayer(
            self.weight[start:stop], None if self.bias is None else self.bias[start:stop], self.cap
        )


class ChunkLoss(NamedTuple):
    function: Callable[[Tensor, slice, bool], tuple[Tensor, Tensor | None]]
    """It takes a chunk's logits, which it overwrites; which tokens they are of; and whether their gradient
    is wanted. It returns each token's loss, and that gradient."""
    tokens: int
    """How many tokens a chunk has."""


def cross_entropy_loss(targets: Tensor, kernels: Kernels, axis: Axis, first: int = 0) -> ChunkLoss:
    """This rank holds the vocabulary from `first` on. The caller leaves out the ignored tokens."""
    targets = targets - first
    over_ranks = None if axis.size == 1 else lambda mine: gather_over(mine[None], axis).logsumexp(0)
    return ChunkLoss(
        lambda logits, chunk, wanted: kernels.cross_entropy(logits, targets[chunk], over_ranks, wanted),
        kernels.loss_chunk,
    )


def divergence_loss(
    teacher: Callable[[slice], Tensor], kind: Divergence, temperature: float, kernels: Kernels, axis: Axis
) -> ChunkLoss:
    """`teacher` gives new logits for a chunk of the tokens, over this rank's vocabulary."""

    def function(logits: Tensor, chunk: slice, wanted: bool) -> tuple[Tensor, Tensor | None]:
        return divergence(
            logits, teacher(chunk), kind, temperature, lambda x: gather_over(x[None], axis), wanted
        )

    return ChunkLoss(function, max(kernels.loss_chunk // 4, 1))  # It holds several copies in float32.


def summed_loss(hidden: Tensor, layer: OutputLayer, loss: ChunkLoss, kernels: Kernels, axis: Axis) -> Tensor:
    """The summed loss of `hidden` [tokens, hidden], on every rank of `axis`."""
    hidden, layer = _as_needed(hidden, layer)
    return sum_over(_SummedLoss.apply(hidden, *layer, loss, kernels), axis)


def token_losses(hidden: Tensor, layer: OutputLayer, loss: ChunkLoss, kernels: Kernels, axis: Axis) -> Tensor:
    """Each token's loss, on every rank of `axis`."""
    hidden, layer = _as_needed(hidden, layer)
    return sum_over(_TokenLosses.apply(hidden, *layer, loss, kernels), axis)


def summed_loss_of_logits(logits: Tensor, loss: ChunkLoss) -> Tensor:
    """The summed loss for a model that has computed all its logits itself."""
    values, gradient = loss.function(logits.detach().clone(), slice(None), logits.requires_grad)
    return values.sum() + (0 if gradient is None else ((logits - logits.detach()) * gradient).sum())


def _as_needed(hidden: Tensor, layer: OutputLayer) -> tuple[Tensor, OutputLayer]:
    """A custom function is told that a weight needs its gradient even when gradients are off."""
    return (hidden, layer) if torch.is_grad_enabled() else map_tensors(Tensor.detach, (hidden, layer))


def _sweep(
    hidden: Tensor,
    layer: OutputLayer,
    loss: ChunkLoss,
    kernels: Kernels,
    wanted: Sequence[bool],
    scales: Tensor | None = None,
) -> tuple[Tensor, list[Tensor | None]]:
    """Each token's loss, and the `wanted` gradients of Σ loss·scale by `hidden`, the weight and the bias."""
    weight, bias, cap = layer
    grad_hidden, grad_weight = torch.empty_like(hidden) if wanted[0] else None, None
    grad_bias = weight.new_zeros(len(weight), dtype=torch.float32) if wanted[2] else None
    values = [hidden.new_empty(0, dtype=torch.float32)]
    for start in range(0, len(hidden), loss.tokens):
        chunk = slice(start, start + loss.tokens)
        logits = kernels.matmul(hidden[chunk], weight.T)
        if bias is not None:
            logits += bias
        squashed = None
        if cap is not None:
            squashed = logits.div_(cap).tanh_()
            logits = squashed * cap
        part, grad = loss.function(logits, chunk, any(wanted))
        del logits
        values.append(part)
        if grad is not None and scales is not None:
            grad.mul_(scales[chunk, None])
        if grad is not None and squashed is not None:
            grad.addcmul_(grad, squashed.square_(), value=-1)
        if grad is not None and grad_hidden is not None:
            grad_hidden[chunk] = kernels.matmul(grad, weight)
        if grad is not None and wanted[1]:
            grad_weight = kernels.add_product(grad_weight, grad.T, hidden[chunk])
        if grad is not None and grad_bias is not None:
            grad_bias += grad.sum(0, dtype=torch.float32)
        del grad, squashed  # Or two chunks' logits would exist at once.
    if wanted[1]:
        grad_weight = torch.zeros_like(weight) if grad_weight is None else grad_weight.to(weight.dtype)
    return torch.cat(values), [grad_hidden, grad_weight, grad_bias]


class _SummedLoss(torch.autograd.Function):
    """It computes the gradients during forward, while a chunk's logits are at hand."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, cap: Any, *how: Any) -> Tensor:
        loss, kernels = how
        values, grads = _sweep(
            hidden, OutputLayer(weight, bias, cap), loss, kernels, ctx.needs_input_grad[:3]
        )
        ctx.save_for_backward(*grads)
        return values.sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # Never in place: zero-bubble schedules call this twice.
        grads = [None if grad is None else grad * scale for grad in ctx.saved_tensors]
        return *grads, None, None, None


class _TokenLosses(torch.autograd.Function):
    """Only backward learns how much each token counts, so it computes the logits again for a trained layer.

    With a frozen layer, a token's gradient is computed during forward, and scaled later.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, cap: Any, *how: Any) -> Tensor:
        loss, kernels = ctx.how = how
        ctx.cap, ctx.is_trained = cap, any(ctx.needs_input_grad[1:3])
        wanted = ctx.needs_input_grad[0] and not ctx.is_trained, False, False
        values, grads = _sweep(hidden, OutputLayer(weight, bias, cap), loss, kernels, wanted)
        ctx.save_for_backward(*(hidden, weight, bias) if ctx.is_trained else grads)
        return values

    @staticmethod
    def backward(ctx: Any, scales: Tensor) -> tuple[Tensor | None, ...]:
        (first, weight, bias), (loss, kernels) = ctx.saved_tensors, ctx.how
        if not ctx.is_trained:
            return (first * scales[:, None]).to(first.dtype), None, None, None, None, None
        layer = OutputLayer(weight, bias, ctx.cap)
        return *_sweep(first, layer, loss, kernels, ctx.needs_input_grad[:3], scales)[1], None, None, None
