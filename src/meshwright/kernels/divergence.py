"""The divergence of one chunk of logits from a teacher's, and its gradient."""

import math
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from meshwright.config.task import Divergence

Combine = Callable[[Tensor], Tensor]
"""It gives each token's value from all ranks that share the vocabulary, as [ranks, tokens]."""


def divergence(
    logits: Tensor,
    teacher: Tensor,
    kind: Divergence,
    temperature: float,
    of_ranks: Combine,
    wants_gradient: bool,
) -> tuple[Tensor, Tensor | None]:
    """Both are [tokens, this rank's vocabulary], and are overwritten.

    It returns this rank's part of each token's divergence, and the gradient of the whole by these logits.
    """

    def log_softmax(values: Tensor) -> Tensor:
        values = values.float().div_(temperature)
        return values.sub_(of_ranks(values.logsumexp(1)).logsumexp(0)[:, None])

    ours, theirs = log_softmax(logits), log_softmax(teacher)
    ratios = ours - theirs
    ours, theirs = ours.exp_(), theirs.exp_()
    if kind == "forward":
        values, gradient = -ratios.mul_(theirs).sum(1), ours.sub_(theirs)
    else:
        teachers_part: Tensor | float = 0.0
        if kind == "jsd":  # Half of each model's divergence from the mean of the two.
            teachers_part = F.logsigmoid(-ratios).add_(math.log(2)).mul_(theirs).sum(1) / 2
            ratios = F.logsigmoid(ratios).add_(math.log(2)).div_(2)
        gradient = ratios.mul_(ours)
        part = gradient.sum(1)
        values = part + teachers_part
        if wants_gradient:
            gradient.addcmul_(ours, of_ranks(part).sum(0)[:, None], value=-1)
    return values, gradient.div_(temperature).to(logits.dtype) if wants_gradient else None
