"""Which steps a run passes over, and when it goes back. All ranks decide alike, from the step's totals.

A step that is passed over takes its batch and its number like any other, and changes no weight. So the data
of a step never depends on what was decided.
"""

import itertools
import math
import statistics
from typing import NamedTuple

from meshwright.checkpoint.schema import CourseState
from meshwright.config.train import TrainConfig

WINDOW, LEAST_STEPS = 64, 16
"""The ordinary steps that give the deviation, and the last of them, which give the mean."""
ROLLBACK_DEVIATIONS = 6.0
PATIENCE = 5
"""The steps in a row with a high loss or a gradient that is not finite, after which a run goes back."""
MOST_SPIKES = 16
"""After so many spikes in a row, the cause is the weights or a lasting change of the data."""


class Limits(NamedTuple):
    """A step is applied only if its loss and its gradient norm are at most these."""

    loss: float
    grad_norm: float


class Course:
    def __init__(self, train: TrainConfig, state: CourseState) -> None:
        self.state, self._train, self._listed = state, train, set(train.skip_steps)

    def planned(self, step: int) -> str | None:
        """Why the step is passed over whatever it gives, if it is."""
        if any(first <= step <= last for first, last in self.state.passed):
            return "the run was rolled back to pass over it"
        return "train.skip_steps lists it" if step in self._listed else None

    def limits(self, step: int, is_short: bool = False) -> Limits | None:
        """A batch that `is_short`, as the last may be, varies more than the others, and is no spike."""
        if self.planned(step):
            return Limits(-math.inf, -math.inf)
        return self._usual() if self._skips_spikes(step) and not is_short else None

    def _skips_spikes(self, step: int) -> bool:
        """Bad data may go on after the steps that a rollback passes over."""
        follows_rollback = any(last == step - self.state.streak - 1 for _, last in self.state.passed)
        return self._train.skip_spikes is not None or follows_rollback

    def _usual(self) -> Limits | None:
        if len(self.state.recent) < LEAST_STEPS:
            return None
        deviations = self._train.skip_spikes or ROLLBACK_DEVIATIONS

        def bound(values: list[float], least_deviation: float) -> float:
            # Changes from step to step give the deviation, or a loss that falls would hide its spikes.
            changes = [later - value for value, later in itertools.pairwise(values)]
            deviation = math.sqrt(statistics.fmean([change * change for change in changes]) / 2)
            return statistics.fmean(values[-LEAST_STEPS:]) + deviations * max(deviation, least_deviation)

        # The floors keep a very even run from skipping on rounding. Norms vary by factors, hence their logs.
        losses, norms = [loss for loss, _ in self.state.recent], [norm for _, norm in self.state.recent]
        log_norm = bound([math.log(max(norm, 1e-30)) for norm in norms], 0.1)
        return Limits(bound(losses, 0.01 * abs(losses[-1])), math.exp(min(log_norm, 700)))

    def observe(self, step: int, loss: float, grad_norm: float, is_spike: bool) -> range | None:
        """Take note of a step. If the run must go back, return the steps to pass over.

        It does so with both settings off too, so that a resume or a fork can turn them on at once.
        """
        state, is_finite = self.state, math.isfinite(grad_norm)
        if self.planned(step):
            state.streak = 0
            return None
        if is_finite and not math.isfinite(loss):
            return None
        usual, skips = self._usual(), self._skips_spikes(step)
        if is_finite and not is_spike and (usual is None or loss <= usual.loss):
            state.recent, state.streak = [*state.recent[1 - WINDOW :], (loss, grad_norm)], 0
            return None
        state.streak += 1
        if state.streak < (MOST_SPIKES if skips and is_finite else PATIENCE):
            return None
        if self._train.rollback:  # The update before the first bad step may be the cause.
            return range(step - state.streak, step + 1)
        state.recent, state.streak = [], 0
        return None

    def forget(self) -> None:
        """The recent steps no longer say what is usual. A streak goes on while gradients are not finite."""
        self.state.recent = []
