"""The output layer and cross-entropy in one, a chunk of tokens at a time, so that all logits never exist."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from meshwright.kernels.choose import Kernels
from meshwright.kernels.cross_entropy import log_probs_of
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


def cross_entropy_sum(
    hidden: Tensor, layer: OutputLayer, targets: Tensor, kernels: Kernels, axis: Axis, first: int = 0
) -> Tensor:
    """The summed loss of `hidden` [tokens, hidden], on every rank of `axis`.

    Each rank's `layer` holds the vocabulary from `first` on. The caller leaves out the ignored tokens.
    """
    if not torch.is_grad_enabled():
        hidden, layer = map_tensors(Tensor.detach, (hidden, layer))
    return sum_over(_ChunkedLoss.apply(hidden, *layer, targets - first, kernels, axis), axis)


class _ChunkedLoss(torch.autograd.Function):
    """It computes the gradients during forward, while a chunk's logits are at hand.

    Its value is this rank's part of the loss, and its gradient that of the whole loss by this rank's logits.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cap: float | None,
        targets: Tensor,
        kernels: Kernels,
        axis: Axis,
    ) -> Tensor:
        wants_hidden, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        grad_hidden = torch.empty_like(hidden) if wants_hidden else None
        grad_weight = None
        grad_bias = weight.new_zeros(len(weight), dtype=torch.float32) if wants_bias else None
        loss = hidden.new_zeros((), dtype=torch.float32)
        over_ranks = None if axis.size == 1 else lambda mine: gather_over(mine[None], axis).logsumexp(0)
        for start in range(0, len(hidden), kernels.loss_chunk):
            chunk = slice(start, start + kernels.loss_chunk)
            logits = kernels.matmul(hidden[chunk], weight.T)
            if bias is not None:
                logits += bias
            squashed = None
            if cap is not None:
                squashed = logits.div_(cap).tanh_()
                logits = squashed * cap
            part, grad = kernels.cross_entropy(logits, targets[chunk], over_ranks, any(ctx.needs_input_grad))
            del logits
            loss += part
            if grad is not None and squashed is not None:
                grad.addcmul_(grad, squashed.square_(), value=-1)
            if grad is not None and grad_hidden is not None:
                grad_hidden[chunk] = kernels.matmul(grad, weight)
            if grad is not None and wants_weight:
                grad_weight = kernels.add_product(grad_weight, grad.T, hidden[chunk])
            if grad is not None and grad_bias is not None:
                grad_bias += grad.sum(0, dtype=torch.float32)
            del grad, squashed  # Or two chunks' logits would exist at once.
        if wants_weight:
            grad_weight = torch.zeros_like(weight) if grad_weight is None else grad_weight.to(weight.dtype)
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # Never in place: zero-bubble schedules call this twice.
        grads = [None if grad is None else grad * scale for grad in ctx.saved_tensors]
        return *grads, None, None, None, None


def token_log_probs(hidden: Tensor, layer: OutputLayer, targets: Tensor, kernels: Kernels) -> Tensor:
    """Each target's log-probability. Backward computes each chunk's logits again."""

    def of_chunk(hidden: Tensor, targets: Tensor, *parts: Any) -> Tensor:
        return log_probs_of(OutputLayer(*parts).logits(hidden, kernels.linear), targets)

    chunks = zip(hidden.split(kernels.loss_chunk), targets.split(kernels.loss_chunk), strict=True)
    return torch.cat([checkpoint(of_chunk, part, ids, *layer, use_reentrant=False) for part, ids in chunks])
