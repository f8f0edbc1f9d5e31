"""Which of a run's checkpoints is exported: the last, the best, or that of a step."""

import logging

from meshwright.checkpoint.folders import checkpoint_folder, list_checkpoints
from meshwright.checkpoint.home import follow, home_of
from meshwright.checkpoint.retention import BEST
from meshwright.checkpoint.store import Checkpoint, find_checkpoint
from meshwright.config import Config
from meshwright.errors import InputError
from meshwright.runtime.session import Runtime
from meshwright.runtime.urls import Location

logger = logging.getLogger(__name__)


def check_choice(config: Config, total_steps: int) -> None:
    """Refuse, before training, an `export.checkpoint` that the run will not have."""
    choice, saved = config.export.checkpoint, [step for step, _ in list_checkpoints(home_of(config))]
    if choice == BEST and not config.checkpoint.keep_best:
        raise InputError("export.checkpoint='best' needs checkpoint.keep_best=true.")
    if isinstance(choice, int) and choice > total_steps:
        raise InputError(f"export.checkpoint={choice} lies beyond the run's {total_steps} steps.")
    if isinstance(choice, int) and choice not in saved and config.train.patience:
        raise InputError(
            f"train.patience may end the run before export.checkpoint={choice}; use best or last."
        )
    if isinstance(choice, int) and choice not in saved and choice < max(saved, default=0):
        raise InputError(f"export.checkpoint={choice} has passed and was not kept; the run has {saved}.")


def choose_checkpoint(path: str | Location, choice: int | str, runtime: Runtime) -> Checkpoint:
    """A collective call. `path` is a run's folder, or with the choice `last` also one of its checkpoints."""
    saved = runtime.all_gather_objects([step for step, _ in list_checkpoints(follow(path))])[0]
    if choice == "last":
        newest = find_checkpoint(path, runtime)
        if saved and (best := _best_step(newest)) not in (None, newest.step):
            logger.warning(
                "Step %d is the last, but step %d had the lowest evaluation loss. To export that one, use "
                "--checkpoint best (export.checkpoint in a job).",
                *(newest.step, best),
            )
        return newest
    if not saved:
        raise InputError(f"--checkpoint={choice} chooses among a run's checkpoints, and {path} has none.")
    step = _best_step(find_checkpoint(path, runtime, checksums=False)) if choice == BEST else choice
    if step is None:
        raise InputError(f"{path} has no best step: it needs checkpoint.keep_best=true and held-out data.")
    if str(step) not in map(str, saved):
        raise InputError(f"--checkpoint={choice} must be last, best or one of the run's steps, {saved}.")
    return find_checkpoint(checkpoint_folder(follow(path), int(step)), runtime)


def _best_step(newest: Checkpoint) -> int | None:
    return next((int(step) for step, reasons in newest.run.kept.items() if BEST in reasons), None)
