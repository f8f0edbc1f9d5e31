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
from meshwright.step.course import Limits


class LossSums(NamedTuple):
    """Sums over micro-batches. They are kept and sent as one float64 tensor, in this order."""

    loss: Tensor
    """Σ loss·weight"""
    aux: Tensor
    weight: Tensor
    micro_batches_with_aux: Tensor

    @classmethod
    def zeros(cls, device: torch.device) -> Tensor:
        return torch.zeros(len(cls._fields), dtype=torch.float64, device=device)

    def mean(self) -> float:
        return (self.loss / self.weight).item()


class _StepSums(NamedTuple):
    """The numbers that follow the `LossSums` in the all-reduce."""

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
    sources: Tensor | None = None
    """The `sums_by_source` of a mixture."""
    is_passed: bool = False
    """Whether the step is sound, and was left out only for its `Limits`."""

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
        sources: Tensor | None = None,
        limits: Limits | None = None,
    ) -> None:
        """`losses` holds the `LossSums`. `rate` is None if this rank has no default learning rate."""
        mesh = runtime.mesh
        gives_rate = rate is not None and mesh.dp.rank == mesh.sequence.rank == 0  # One for each stage.
        known = torch.tensor([tokens, rate if gives_rate else 0, gives_rate, *flags], dtype=torch.float64)
        counted = [part.flatten() for part in (sources, counts) if part is not None]
        numbers = torch.cat([losses, squares[None], upload(known, runtime.device), *counted])
        numbers = runtime.all_reduce(numbers, "sum")
        sizes = [
            len(LossSums._fields),
            len(_StepSums._fields),
            len(flags),
            0 if sources is None else sources.numel(),
        ]
        losses, others, raised, by_source, summed = numbers.split([*sizes, len(numbers) - sum(sizes)])
        weight, squares = LossSums(*losses).weight, _StepSums(*others).squares
        # Ranks along tp and cp each added the same loss.
        self.scale = torch.where(weight != 0, 1 / (weight * mesh.sequence.size), 0)
        """The factor from the summed gradients to those of the mean loss, or 0 if the batch has no weight."""
        self.grad_norm = torch.where(weight != 0, squares.sqrt() * self.scale, 0)
        self.applies = self.grad_norm.isfinite() & (self.scale != 0)
        if limits is not None:
            loss = LossSums(*losses).loss / weight
            self.applies &= (loss <= limits.loss) & (self.grad_norm <= limits.grad_norm)
        self._rate = rate
        sources = None if sources is None else by_source.view(sources.shape)
        summed_counts = None if counts is None else summed.view(counts.shape)
        self._download = Download(
            [losses, others, self.grad_norm, self.applies, raised, summed_counts, metrics, sources]
        )

    def gradient_factor(self, max_norm: float) -> Tensor:
        """The factor that averages the summed gradients and clips them. A `max_norm` of 0 does not clip."""
        return self.scale * (max_norm / (self.grad_norm + 1e-6)).clamp(max=1) if max_norm else self.scale

    @cached_property
    def on_host(self) -> Totals:
        """The step's one read. It waits for backward, but not for an update that was queued since."""
        losses, others, grad_norm, applies, raised, counts, metrics, sources = self._download.wait()
        sums, step = LossSums(*losses), _StepSums(*others)
        return Totals(
            loss=sums.mean() if sums.weight else math.nan,
            aux_loss=float(sums.aux / sums.weight) if sums.micro_batches_with_aux and sums.weight else None,
            grad_norm=grad_norm.item(),
            is_applied=bool(applies),
            tokens=int(step.tokens),
            lr=float(step.rate / step.ranks_with_rate.clamp(min=1)) if self._rate is None else self._rate,
            flags=[count > 0 for count in raised.tolist()],
            counts=counts,
            metrics=metrics,
            sources=sources,
            is_passed=bool(sums.weight and grad_norm.isfinite() and not applies),
        )
