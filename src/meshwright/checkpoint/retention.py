"""Which steps a run saves, and which of its checkpoints it keeps. No torch."""

import logging
import math
from collections.abc import Callable

from meshwright.checkpoint import folders
from meshwright.checkpoint.manifest import RunRecord
from meshwright.config import Config
from meshwright.runtime.urls import Location

logger = logging.getLogger(__name__)
BEST = "best"


class Retention:
    """The rules of `[checkpoint]`, continued from what an `earlier` checkpoint recorded."""

    def __init__(self, config: Config, total_steps: int, earlier: RunRecord) -> None:
        self._settings, self._total_steps = config.checkpoint, total_steps
        keeps_stable = config.schedule.name == "wsd" and config.checkpoint.keep_before_decay
        self._before_decay = config.schedule.decay_start(total_steps) if keeps_stable else None
        self.kept, self.best_loss = earlier.kept, earlier.best_loss
        self._exported, self._is_owed = config.export.checkpoint, False

    def due(
        self, step: int, *, eval_loss: float | None = None, by_time: bool = False, skipped: bool = False
    ) -> bool:
        """A regular save waits for a step that is not `skipped`, so that it prunes no sounder checkpoint."""
        regular = by_time or self._is_owed or _is_multiple(step, self._settings.every)
        self._is_owed = regular and skipped
        return (regular and not skipped) or step == self._total_steps or bool(self._reasons(step, eval_loss))

    def forget_best(self) -> None:
        """The held-out data has changed. The step that was best on the old stays, under another reason."""
        self.kept = {
            step: [f"{why} before" if why == BEST else why for why in all] for step, all in self.kept.items()
        }
        self.best_loss = None

    def note_save(self, step: int, eval_loss: float | None) -> None:
        """Record why this step is kept for good, if it is. A new best step replaces the last one."""
        if BEST in (reasons := self._reasons(step, eval_loss)):
            others = {key: [reason for reason in why if reason != BEST] for key, why in self.kept.items()}
            self.kept, self.best_loss = {key: why for key, why in others.items() if why}, eval_loss
        if reasons:
            self.kept[str(step)] = reasons  # JSON's keys are text.

    def is_kept(self, step: int) -> bool:
        return str(step) in self.kept or bool(self._reasons(step))

    def _reasons(self, step: int, eval_loss: float | None = None) -> list[str]:
        settings, best = self._settings, math.inf if self.best_loss is None else self.best_loss
        holds = {
            "milestone": step in settings.milestones or _is_multiple(step, settings.keep_every),
            "export": step == self._exported,
            "before decay": step == self._before_decay,
            BEST: settings.keep_best and eval_loss is not None and eval_loss < best,
        }
        return [reason for reason, true in holds.items() if true]


def prune(
    run_dir: Location, newest: int, keep: int, is_kept: Callable[[int], bool] = lambda _: False
) -> None:
    """Of the checkpoints up to step `newest`, remove all but the last `keep` and those kept for good."""
    listed = [(step, folder) for step, folder in folders.list_checkpoints(run_dir) if step <= newest]
    for step, folder in listed[:-keep]:
        if not is_kept(step):
            try:
                folders.storage_of(folder).remove(folder)
            except OSError as error:
                logger.warning("Could not remove %s: %s.", folder, error.strerror)


def _is_multiple(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)
