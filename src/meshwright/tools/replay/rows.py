"""The rows of the files that make up a step's batch."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from meshwright.checkpoint.store import find_checkpoint
from meshwright.data.batches.order import Pick
from meshwright.errors import InputError
from meshwright.job.resolve import Resolved
from meshwright.step.progress import Progress, indices_from, progress_of
from meshwright.tools.replay.job import Replay, require_same_order

Detail = tuple[np.ndarray, np.ndarray]
"""A sample's loss·weight and its weight, as one number each or for each position."""


@dataclass(frozen=True)
class Row:
    origin: str
    text: str
    loss: float | None


def picks_of(replay: Replay, resolved: Resolved) -> list[Pick]:
    """The step's samples, which follow from a checkpoint's place in the data."""
    sources, settings = len(resolved.datasets.sources), resolved.config.checkpoint
    start = replay.before or (settings.branch_from if settings.branch_mode == "continue" else None)
    progress = (
        progress_of(find_checkpoint(start, checksums=False), sources) if start else Progress((0,) * sources)
    )
    if progress.step >= replay.step:
        raise InputError(f"There is no checkpoint left from which step {replay.step} can be reached.")
    require_same_order(progress, resolved, replay)
    return deque(indices_from(progress, resolved, replay.step), 1)[0].picks


def rows_of(resolved: Resolved, picks: list[Pick], details: Mapping[int, Detail]) -> list[Row]:
    """The worst loss comes first. A row that is cut counts as far as it is in the batch."""
    corpus, tokenizer, rows = resolved.datasets.corpus, resolved.tokenizer, []
    for place, (source, index) in enumerate(picks):
        values, weights = details.get(place, (np.zeros(()), np.zeros(())))
        if corpus is None:
            rows.append(Row(f"sample {index}", "", _mean(values, weights)))
            continue
        sample = corpus.train[source][index]
        ids, real = (
            sample[key].reshape(-1, sample[key].shape[-1]) for key in ("input_ids", "attention_mask")
        )
        for origin, span in corpus.train[source].origins(index):
            texts = [part[span][mask[span] != 0].tolist() for part, mask in zip(ids, real, strict=True)]
            text = " | ".join(map(tokenizer.decode if tokenizer else str, texts))
            within = (..., span) if values.ndim else ()
            rows.append(Row(origin, text, _mean(values[within], weights[within])))
    return sorted(rows, key=lambda row: np.inf if row.loss is None else -np.nan_to_num(row.loss, nan=np.inf))


def _mean(values: np.ndarray, weights: np.ndarray) -> float | None:
    return float(values.sum() / weights.sum()) if weights.sum() else None
