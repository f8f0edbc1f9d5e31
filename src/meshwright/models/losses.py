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

    Each rank's `weight` holds the vocabulary from `first` on. No target is ignored: pick the tokens first.
    """
    if not torch.is_grad_enabled():
        hidden, weight = hidden.detach(), weight.detach()
    return sum_over(_CrossEntropy.apply(hidden, weight, targets - first, kernels, axis), axis)


class _CrossEntropy(torch.autograd.Function):
    """Computes the gradients during forward, while a chunk's logits are at hand.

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
        is_mine = ((targets >= 0) & (targets < len(weight))).float()[:, None]
        targets = targets.clamp(0, len(weight) - 1)[:, None]
        for start in range(0, len(hidden), kernels.loss_chunk):
            chunk = slice(start, start + kernels.loss_chunk)
            log_probs = _log_softmax_(kernels.matmul(hidden[chunk], weight.T).float(), axis)
            loss -= (log_probs.gather(1, targets[chunk]) * is_mine[chunk]).sum()
            if not (wants_hidden or wants_weight):
                continue
            grad = log_probs.exp_().scatter_add_(1, targets[chunk], -is_mine[chunk]).to(hidden.dtype)
            if grad_hidden is not None:
                grad_hidden[chunk] = kernels.matmul(grad, weight)
            if wants_weight:
                grad_weight = _add_product_(grad_weight, grad.T, hidden[chunk], kernels)
            del log_probs, grad  # Or two chunks' logits would exist at once.
        if wants_weight:
            grad_weight = torch.zeros_like(weight) if grad_weight is None else grad_weight.to(weight.dtype)
        ctx.save_for_backward(grad_hidden, grad_weight)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # Never in place: zero-bubble schedules call this twice.
        grads = [None if grad is None else grad * scale for grad in ctx.saved_tensors]
        return *grads, None, None, None


def _add_product_(total: Tensor | None, a: Tensor, b: Tensor, kernels: Kernels) -> Tensor:
    """`total + a @ b` in float32, in place."""
    if total is None:
        return kernels.matmul(a, b).float()
    is_plain = kernels.matmul is torch.mm and a.dtype == torch.float32
    return total.addmm_(a, b) if is_plain else total.add_(kernels.matmul(a, b))


def _log_softmax_(logits: Tensor, axis: Axis) -> Tensor:
    """In place, over the vocabulary of all ranks."""
    corner = logits[:, 0].clone()
    log_probs = torch.log_softmax(logits, dim=1, out=logits)
    if axis.size == 1:
        return log_probs
    mine = corner - log_probs[:, 0]  # The log-sum-exp of this rank's logits.
    return log_probs.add_((mine - gather_over(mine[None], axis).logsumexp(0))[:, None])


def token_log_probs(hidden: Tensor, weight: Tensor, targets: Tensor, kernels: Kernels) -> Tensor:
    """Each target's log-probability. Backward computes each chunk's logits again."""

    def of_chunk(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        return kernels.linear(hidden, weight).float().log_softmax(1).gather(1, targets[:, None])[:, 0]

    chunks = zip(hidden.split(kernels.loss_chunk), targets.split(kernels.loss_chunk), strict=True)
    return torch.cat([checkpoint(of_chunk, part, weight, ids, use_reentrant=False) for part, ids in chunks])
