"""The loss of one chunk of logits, and its gradient in the logits' memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from meshwright.kernels.compiling import compile_function

OverRanks = Callable[[Tensor], Tensor] | None
"""It turns each token's log-sum-exp of this rank's logits into that of all ranks'. None on one rank."""
CrossEntropy = Callable[[Tensor, Tensor, OverRanks, bool], tuple[Tensor, Tensor | None]]
"""It takes logits [tokens, this rank's vocabulary], which it overwrites; targets, which may lie in another
rank's vocabulary; and whether a gradient is wanted. It returns each token's loss, or 0 if the target is
another rank's, and the gradient of all ranks' loss by these logits."""


def in_place_cross_entropy(
    logits: Tensor, targets: Tensor, over_ranks: OverRanks, wants_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """On a CPU, torch's `log_softmax` drops the small terms of a large vocabulary. Its probabilities then sum
    to 1 + 1e-5, which puts GPT-2's gradients 1e-3 off, and differently under tp. `sum` keeps those terms.
    """
    dtype, logits = logits.dtype, logits.float()
    is_mine = ((targets >= 0) & (targets < logits.shape[1])).float()[:, None]
    targets, highest = targets.clamp(0, logits.shape[1] - 1)[:, None], logits.amax(1, keepdim=True)
    picked = logits.sub_(highest).gather(1, targets)
    log_sums = logits.exp_().sum(1, keepdim=True).log()
    if over_ranks is not None:
        log_sums = over_ranks((log_sums + highest)[:, 0])[:, None] - highest
    loss = ((log_sums - picked) * is_mine)[:, 0]
    if not wants_gradient:
        return loss, None
    return loss, logits.mul_((-log_sums).exp()).scatter_add_(1, targets, -is_mine).to(dtype)


def log_probs_of(logits: Tensor, targets: Tensor) -> Tensor:
    """Each target's log-probability, with autograd, and for the same reason without `log_softmax`."""
    logits = logits.float()
    return logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(1)


def compiled_cross_entropy() -> CrossEntropy:
    """A `CrossEntropy` of two fused passes over the logits, which never exist in float32."""
    summarize, to_gradient = compile_function(_summarize), compile_function(_to_gradient)

    def cross_entropy(
        logits: Tensor, targets: Tensor, over_ranks: OverRanks, wants_gradient: bool
    ) -> tuple[Tensor, Tensor | None]:
        targets = targets.clone()  # The compiler would make a graph for each place of a slice.
        log_sums, picked, is_mine = summarize(logits, targets)
        log_sums = log_sums if over_ranks is None else over_ranks(log_sums)
        if wants_gradient:
            to_gradient(logits, targets, log_sums)
        return (log_sums - picked) * is_mine, logits if wants_gradient else None

    return cross_entropy


def _summarize(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    inside = targets.clamp(0, logits.shape[1] - 1)
    return (
        logits.float().logsumexp(1),
        logits.gather(1, inside[:, None])[:, 0].float(),
        (inside == targets).float(),
    )


def _to_gradient(logits: Tensor, targets: Tensor, log_sums: Tensor) -> None:
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    logits.copy_((logits.float() - log_sums[:, None]).exp() - is_target.float())
