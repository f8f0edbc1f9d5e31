"""What goes wrong with the rate or the data when a changed job continues from a checkpoint's step."""

import logging
import math

from meshwright.checkpoint.folders import checkpoint_folder
from meshwright.checkpoint.store import Checkpoint
from meshwright.config import Config
from meshwright.config.job import ScheduleConfig
from meshwright.job.identity import Identity
from meshwright.optim.schedules import rate_factor

logger = logging.getLogger(__name__)


def after_decay(checkpoint: Checkpoint, config: Config, identity: Identity) -> str:
    """Advice for a `wsd` run that is made longer although its rate has decayed."""
    stable = [int(step) for step, reasons in checkpoint.run.kept.items() if "before decay" in reasons]
    was_shorter = checkpoint.run.identity.get("train.steps", 0) < identity.get("train.steps", 0)
    if not (config.schedule.name == "wsd" and was_shorter and stable and checkpoint.step > max(stable)):
        return ""
    before = checkpoint_folder(checkpoint.folder.parent.parent, max(stable))
    return (
        f"\nThe rate has decayed since step {max(stable)}, and would jump up. To extend the run "
        "from before its decay, use another run.dir with "
        f"checkpoint.branch_mode=continue checkpoint.branch_from={before}"
    )


def warn_of_jump(parent: Checkpoint, config: Config, identity: Identity) -> None:
    assert parent.trainer is not None
    earlier = ScheduleConfig.model_validate(parent.trainer.config["schedule"])
    then = rate_factor(earlier, parent.step, parent.run.identity["train.steps"])
    now = rate_factor(config.schedule, parent.step, identity["train.steps"])
    if not math.isclose(then, now, rel_tol=0.01):
        logger.warning(
            "The rate jumps: at step %d it was %.3g of its peak, and the branch's schedule has %.3g there.",
            *(parent.step, then, now),
        )


def place_is_lost(checkpoint: Checkpoint, config: Config, identity: Identity) -> str | None:
    """Why the job cannot go on from the checkpoint's place in the data as its user would expect."""
    train, state = config.train, checkpoint.trainer
    then, now = (job.get("data.train") or [] for job in (checkpoint.run.identity, identity))
    if any(source in then and [source] != then[place : place + 1] for place, source in enumerate(now)):
        return (
            f"A source of data.train had another place in the list of {checkpoint.folder}, so some of its "
            "rows come again. Keep the list's order, and drop a source with a weight of 0 in train.phases."
        )
    if state and train.steps is None:
        taken, counted = sum(state.position), train.samples_in(state.step)
        if abs(taken - counted) >= train.batch_size_at(state.step):
            return (
                f"{checkpoint.folder} has taken {taken:,} samples, but train.epochs and train.tokens count "
                f"{counted:,} for its steps. Change the batch size in train.phases, or give train.steps."
            )
    return None
