"""The loss and the tokens of each source of a mixture."""

from collections.abc import Sequence

import torch
from torch import Tensor

from meshwright.data.batches.loader import Batch
from meshwright.runtime.transfer import upload
from meshwright.step.task_calls import Outcome


def source_names(names: Sequence[str]) -> list[str]:
    """Sources of the same name get their place in the list."""
    return [f"{name}-{n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]


def sums_by_source(outcome: Outcome, batch: Batch, sources: Sequence[int], count: int) -> Tensor:
    """This rank's Σ loss·weight, Σ weight and tokens, as [3, count]. `sources` has each place's source."""
    device, member = outcome.sums.device, torch.zeros(batch.size, count, dtype=torch.float64)
    for part in batch.micro_batches:
        member[range(batch.size)[part.rows][: len(part.places)], [sources[p] for p in part.places]] = 1
    rows = torch.zeros(3, batch.size, dtype=torch.float64, device=device)
    if outcome.row_tokens is not None:
        rows[2] = upload(outcome.row_tokens, device)
    for part, values, weights in outcome.details:
        for row, summed in enumerate((values, weights)):
            rows[row, part.rows] = upload(summed.reshape(part.size, -1).sum(1), device)
    member = upload(member, device)
    return torch.where(member != 0, rows[:, :, None], 0).sum(1)  # A filler row's loss may be NaN.


def source_metrics(sums: Tensor, names: Sequence[str]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, (loss, weight, tokens) in zip(names, sums.T.tolist(), strict=True):
        metrics |= {f"sources/{name}/loss": loss / weight} if weight else {}
        metrics[f"sources/{name}/tokens"] = int(tokens)
    return metrics
