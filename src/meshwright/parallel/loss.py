"""The output layer and cross-entropy in one, a chunk of tokens at a time, so that all logits never exist."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from meshwright.kernels.choose import Kernels
from meshwright.parallel.collectives import gather_over, sum_over
from meshwright.runtime.mesh import Axis

IGNORED = -100


def cross_entropy_sum(
    hidden: Tensor, weight: Tensor, targets: Tensor, kernels: Kernels, axis: Axis, first: int = 0
) -> Tensor:
    """The summed loss of `hidden` [tokens, hidden], on every rank of `axis`.

    Each rank's `weight` holds the vocabulary from `first` on. The caller leaves out the ignored tokens.
    """
    if not torch.is_grad_enabled():
        hidden, weight = hidden.detach(), weight.detach()
    return sum_over(_ChunkedLoss.apply(hidden, weight, targets - first, kernels, axis), axis)


class _ChunkedLoss(torch.autograd.Function):
    """It computes the gradients during forward, while a chunk's logits are at hand.

    Its value is this rank's part of the loss, and its gradient that of the whole loss by this rank's logits.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, kernels: Kernels, axis: Axis
    ) -> Tensor:
        wants_hidden, wants_weight = ctx.needs_input_grad[:2]
        grad_hidden = torch.empty_like(hidden) if wants_hidden else None
        grad_weight = None
        loss = hidden.new_zeros((), dtype=torch.float32)
        over_ranks = None if axis.size == 1 else lambda mine: gather_over(mine[None], axis).logsumexp(0)
        for start in range(0, len(hidden), kernels.loss_chunk):
            chunk = slice(start, start + kernels.loss_chunk)
            part, grad = kernels.cross_entropy(
                kernels.matmul(hidden[chunk], weight.T),
                targets[chunk],
                over_ranks,
                wants_hidden or wants_weight,
            )
            loss += part
            if grad is not None and grad_hidden is not None:
                grad_hidden[chunk] = kernels.matmul(grad, weight)
            if grad is not None and wants_weight:
                grad_weight = kernels.add_product(grad_weight, grad.T, hidden[chunk])
            del grad  # Or two chunks' logits would exist at once.
        if wants_weight:
            grad_weight = torch.zeros_like(weight) if grad_weight is None else grad_weight.to(weight.dtype)
        ctx.save_for_backward(grad_hidden, grad_weight)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # Never in place: zero-bubble schedules call this twice.
        grads = [None if grad is None else grad * scale for grad in ctx.saved_tensors]
        return *grads, None, None, None


def token_log_probs(hidden: Tensor, weight: Tensor, targets: Tensor, kernels: Kernels) -> Tensor:
    """Each target's log-probability. Backward computes each chunk's logits again."""

    def of_chunk(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        return kernels.linear(hidden, weight).float().log_softmax(1).gather(1, targets[:, None])[:, 0]

    chunks = zip(hidden.split(kernels.loss_chunk), targets.split(kernels.loss_chunk), strict=True)
    return torch.cat([checkpoint(of_chunk, part, weight, ids, use_reentrant=False) for part, ids in chunks])
