"""Keeping experts evenly loaded, by an auxiliary loss (arXiv:2101.03961) or a bias (arXiv:2408.15664)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.parallel.collectives import sum_over
from meshwright.runtime.mesh import Axis
from meshwright.runtime.transfer import upload


class Routing(NamedTuple):
    """One layer's sums over each row's tokens, [rows, experts].

    A block returns them instead of recording them, so that recomputation cannot count them twice.
    """

    counts: Tensor
    probabilities: Tensor


@dataclass(frozen=True)
class Balancing:
    """How a whole model's experts are balanced."""

    layers: Sequence[int] = ()
    """The layers that have experts."""
    experts: int = 0
    top_k: int = 0
    aux_loss_coef: float = 0
    bias_rate: float | None = None
    """How far a step moves each router's `balancing_bias`. None if the routers have no bias."""


class Balancer:
    """Balances the `routers` of one stage, which are keyed by layer. A sequence is spread over the `axis`."""

    def __init__(self, balancing: Balancing, routers: Mapping[int, Any], axis: Axis) -> None:
        self._balancing, self._routers, self._axis = balancing, list(routers.values()), axis
        first = balancing.layers.index(min(routers)) if routers else 0
        self._rows = slice(first, first + len(routers))
        self._load: Tensor | None = None

    def observe(
        self, routings: Sequence[Routing], lengths: Tensor, aux: Tensor | None, training: bool
    ) -> Tensor | None:
        """Count a micro-batch's load, and add this rank's part of each row's auxiliary loss to `aux`."""
        if not routings:
            return aux
        counts, probabilities = map(torch.stack, zip(*routings, strict=True))
        if training:
            load = counts.sum(1).long()
            self._load = load if self._load is None else self._load + load
        if not self._balancing.aux_loss_coef:
            return None
        # Under even routing a layer's loss is k, as in Transformers.
        products = (sum_over(counts, self._axis) * probabilities).sum((0, 2))
        loss = self._balancing.experts * products / lengths.clamp(min=1).square()
        return loss if aux is None else aux + loss

    def aux_loss(self, aux: Tensor) -> Tensor:
        """Each row's auxiliary loss, from what `observe` added up over all stages."""
        return sum_over(aux, self._axis) * (self._balancing.aux_loss_coef / len(self._balancing.layers))

    def report_load(self, load: Tensor) -> None:
        """Move the counts since the last call into this stage's rows of `load` [sparse layers, experts]."""
        if self._load is not None:
            load[self._rows], self._load = self._load, None

    def move_biases(self, load: Tensor, device: torch.device) -> None:
        """Favour the experts that got less than the mean of the step's global `load`."""
        if self._balancing.bias_rate is not None:
            mine = load[self._rows]
            directions = upload((mine.sum(1, keepdim=True) - mine * load.shape[1]).sign(), device)
            for router, direction in zip(self._routers, directions, strict=True):
                router.balancing_bias.add_(direction, alpha=self._balancing.bias_rate)


def load_metrics(load: Tensor) -> dict[str, float]:
    relative = load * load.shape[1] / load.sum(1, keepdim=True).clamp(min=1)
    return {
        "experts/max_load": relative.max().item(),
        "experts/min_load": relative.min().item(),
        "experts/load_spread": relative.std(dim=1, correction=0).mean().item(),
    }
