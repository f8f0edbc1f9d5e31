"""How far a run is, and the samples that come next."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from meshwright.checkpoint.schema import CourseState
from meshwright.checkpoint.store import Checkpoint
from meshwright.data.batches.loader import BatchIndices
from meshwright.data.batches.order import DataOrder, Mixture, Position
from meshwright.job.resolve import Resolved


@dataclass
class Progress:
    """With the weights and the optimizer's state, it is all that a resume needs."""

    position: Position
    step: int = 0
    tokens: int = 0
    lowest_loss: float | None = None
    stale_evaluations: int = 0
    """How many evaluations in a row have not gone below the lowest held-out loss."""
    mixture: Mixture | None = None
    course: CourseState = field(default_factory=CourseState)

    def note_evaluation(self, loss: float) -> None:
        is_lower = math.isfinite(loss) and (self.lowest_loss is None or loss < self.lowest_loss)
        self.lowest_loss = loss if is_lower else self.lowest_loss
        self.stale_evaluations = 0 if is_lower else self.stale_evaluations + 1


def progress_of(checkpoint: Checkpoint, sources: int) -> Progress:
    def padded(position: Position) -> Position:  # With `allow_changes` the sources may differ.
        return (*position, *[0] * sources)[:sources]

    state = checkpoint.trainer
    assert state is not None
    # The first release had one set of weights from the first step on.
    weights, origin = state.mixture or (checkpoint.run.identity.get("data.train weights"), ())
    mixture = Mixture(tuple(weights), padded(origin)) if weights else None
    counts = state.step, state.tokens, state.lowest_loss, state.stale_evaluations
    return Progress(padded(state.position), *counts, mixture, copy.deepcopy(state.course))


def indices_from(progress: Progress, resolved: Resolved, last_step: int) -> Iterator[BatchIndices]:
    """The batches of the steps from the next one to `last_step`."""
    datasets, train = resolved.datasets, resolved.config.train
    sizes, position, mixture = list(map(len, datasets.sources)), progress.position, progress.mixture
    shuffle = resolved.config.data.shuffle and not datasets.has_iterable
    for step in range(progress.step + 1, last_step + 1):
        weights = train.weights_at(step) or datasets.weights
        rounded = tuple(round(weight, 12) for weight in weights)
        if mixture is None or mixture.weights != rounded:
            mixture = Mixture(rounded, position if mixture else (0,) * len(sizes))
        size = min(train.batch_size_at(step), resolved.total_samples - train.samples_in(step - 1))
        order, first = DataOrder(sizes, weights, train.seed, shuffle, mixture.origin), sum(position)
        picks, position = order.take(position, size)
        yield BatchIndices(picks, first, position, mixture, train.batch_size_at(step))
