"""Going back to a checkpoint from before the steps that a run is to pass over."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from meshwright.checkpoint import folders
from meshwright.checkpoint.home import home_of
from meshwright.checkpoint.store import find_checkpoint
from meshwright.config import Config
from meshwright.errors import RunError
from meshwright.runtime.session import Runtime

logger = logging.getLogger(__name__)


@dataclass
class Rollback(Exception):
    """The loop's request to begin again."""

    steps: range
    earlier: list[tuple[int, int]]
    """The first and last step of what earlier rollbacks pass over."""


def roll_back(
    request: Rollback, config: Config, runtime: Runtime, require_lease: Callable[[], None]
) -> list[tuple[int, int]]:
    """Remove the checkpoints that the steps have spoiled, and return all that the run now passes over.

    Nothing else is written. A job that is killed now comes to the same decision again.
    """
    home, steps = home_of(config), request.steps
    trouble = f"The loss was high, or the gradient not finite, in steps {steps[1]} to {steps[-1]}"
    if len(request.earlier) >= config.train.rollback:
        raise RunError(
            f"{trouble}, and the run has used its train.rollback={config.train.rollback}. See the rows with "
            f"`meshwright replay {config.run.dir} --step {steps[1]}`."
        )
    with runtime.raise_on_all_ranks():
        listed = folders.list_checkpoints(home) if runtime.is_main_process else []
    saved = runtime.all_gather_objects([step for step, _ in listed])[0]
    if not (earlier := [s for s in saved if s < steps[0]] or [s for s in saved if s == steps[0]]):
        raise RunError(f"{trouble}, and there is no checkpoint from before them to go back to.")
    back, first = earlier[-1], max(steps[0], earlier[-1] + 1)
    logger.warning("%s. Going back to step %d, to pass over steps %d to %d.", trouble, back, first, steps[-1])
    find_checkpoint(folders.checkpoint_folder(home, back), runtime).release()  # It must be intact.
    with runtime.raise_on_all_ranks():
        if runtime.is_main_process:
            require_lease()
        for folder in (folder for step, folder in reversed(listed) if step > back):
            (storage := folders.storage_of(folder)).remove(folder)
            if not storage.is_gone(folder):  # It is being read.
                folders.set_aside(folder)
    return [*request.earlier, (first, steps[-1])]
