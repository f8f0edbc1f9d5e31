"""What all ranks agree on in a step: one all-reduce, which the optimizer uses on the device, and one read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.runtime.session import Runtime
from meshwright.runtime.transfer import Download, upload


class _Sums(NamedTuple):
    """The numbers at the head of the all-reduce."""

    loss: Tensor
    aux: Tensor
    weight: Tensor
    micro_batches_with_aux: Tensor
    squares: Tensor
    tokens: Tensor
    rate: Tensor
    ranks_with_rate: Tensor


@dataclass(frozen=True)
class Totals:
    """A step's totals on the host."""

    loss: float
    aux_loss: float | None
    grad_norm: float
    is_applied: bool
    tokens: int
    lr: float
    flags: list[bool]
    """Each is set if any rank set it."""
    counts: Tensor | None
    """The sum of what the provider counted."""
    metrics: Tensor | None
    """The reduced buffer of the task's metrics, in a step that logs them."""

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.grad_norm)


class DeviceTotals:
    """A step's totals while they are on the device. Making one is a collective call, and does not wait."""

    def __init__(
        self,
        runtime: Runtime,
        *,
        losses: Tensor,
        squares: Tensor,
        tokens: int,
        rate: float | None,
        flags: Sequence[bool],
        counts: Tensor | None,
        metrics: Tensor | None,
    ) -> None:
        """`losses` is `Outcome.sums`. `rate` is None on a rank whose stages have no default learning rate."""
        mesh = runtime.mesh
        gives_rate = rate is not None and mesh.dp.rank == mesh.sequence.rank == 0  # One for each stage.
        known = torch.tensor([tokens, rate if gives_rate else 0, gives_rate, *flags], dtype=torch.float64)
        counted = [] if counts is None else [counts.flatten()]
        numbers = torch.cat([losses, squares[None], upload(known, runtime.device), *counted])
        numbers = runtime.all_reduce(numbers, "sum")
        head, raised, summed = numbers.tensor_split([len(_Sums._fields), len(_Sums._fields) + len(flags)])
        sums = _Sums(*head)
        # Ranks along tp and cp each added the same loss.
        self.scale = torch.where(sums.weight != 0, 1 / (sums.weight * mesh.sequence.size), 0)
        """Turns the summed gradients into those of the mean loss. 0 if the batch has no weight."""
        self.grad_norm = torch.where(sums.weight != 0, sums.squares.sqrt() * self.scale, 0)
        self.applies = self.grad_norm.isfinite() & (self.scale != 0)
        self._rate = rate
        summed_counts = None if counts is None else summed.view(counts.shape)
        self._download = Download([head, self.grad_norm, self.applies, raised, summed_counts, metrics])

    def gradient_factor(self, max_norm: float) -> Tensor:
        """What both averages the summed gradients and clips them. A `max_norm` of 0 does not clip."""
        return self.scale * (max_norm / (self.grad_norm + 1e-6)).clamp(max=1) if max_norm else self.scale

    @cached_property
    def on_host(self) -> Totals:
        """The step's one read. It waits for backward, but not for an update that was queued since."""
        head, grad_norm, applies, raised, counts, metrics = self._download.wait()
        loss, aux, weight, with_aux, _, tokens, rates, raters = head.tolist()
        return Totals(
            loss=loss / weight if weight else math.nan,
            aux_loss=aux / weight if with_aux and weight else None,
            grad_norm=grad_norm.item(),
            is_applied=bool(applies),
            tokens=int(tokens),
            lr=rates / max(raters, 1) if self._rate is None else self._rate,
            flags=[count > 0 for count in raised.tolist()],
            counts=counts,
            metrics=metrics,
        )
