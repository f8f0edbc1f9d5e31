"""Choosing the checkpoint that a run starts from, and checking that it belongs to the same job."""

import json
import logging
from pathlib import Path

from meshwright.checkpoint import folders
from meshwright.checkpoint.home import follow, home_of
from meshwright.checkpoint.store import Checkpoint, find_checkpoint, newest_intact
from meshwright.config import Config
from meshwright.config.paths import expanded
from meshwright.errors import InputError
from meshwright.job.identity import Identity, recorded_identity
from meshwright.job.pinning import FIRST_WEIGHTS
from meshwright.observe.events import read_events
from meshwright.runtime.agreement import show
from meshwright.runtime.session import Runtime
from meshwright.runtime.urls import Location
from meshwright.step.state import Start
from meshwright.train.continuity import after_decay, place_is_lost, warn_of_jump

logger = logging.getLogger(__name__)
_BRANCH = "checkpoint.branch_from"


def find_start(
    config: Config, runtime: Runtime, identity: Identity, is_rollback: bool = False
) -> tuple[Start | None, Identity]:
    """The run's newest intact checkpoint, or else the one it branches from, or else None. A collective call.

    Also returns the identity that the run's checkpoints record, which adds where the run branched from.
    A rollback may go back to before a change that the run was allowed.
    """
    settings, run_dir = config.checkpoint, expanded(config.run.dir).absolute()
    identity = json.loads(json.dumps(identity)) | {_BRANCH: settings.branch_from}  # As a manifest holds it.
    runtime.require_same(identity | {_BRANCH: settings.branch_from is not None})
    if checkpoint := newest_intact(home := home_of(config), runtime):
        recorded = recorded_identity(checkpoint, identity, config, runtime.device)
        _require_same_branch(checkpoint, config, home)
        identity[_BRANCH] = identity[_BRANCH] or recorded.get(_BRANCH)
        changes, advice = _differences(recorded, identity), after_decay(checkpoint, config, identity)
        _require_unchanged(checkpoint, changes + advice, settings.allow_changes or is_rollback)
        if fault := place_is_lost(checkpoint, config, identity) if changes else None:
            logger.warning("%s", fault)
        _require_skips_ahead(checkpoint, config)
        _set_aside_newer(home, checkpoint, runtime)
        return Start(checkpoint, True, optimizer=True, changed=_changed(recorded, identity)), identity
    _require_never_saved(run_dir, runtime)
    start = branch_start(config, runtime)
    if start and start.continues:
        parent = start.checkpoint
        if parent.step >= identity["train.steps"]:
            raise InputError(
                f"{parent.folder} leaves none of the run's {identity['train.steps']} steps to take."
            )
        _require_skips_ahead(parent, config)
        if fault := place_is_lost(parent, config, identity):
            raise InputError(fault)
        warn_of_jump(parent, config, identity)
        recorded = recorded_identity(parent, identity, config, runtime.device)
        if changes := _differences(
            recorded | {key: identity.get(key) for key in (_BRANCH, FIRST_WEIGHTS)}, identity
        ):
            logger.info(
                "The branch differs from its parent:\n%s", changes + after_decay(parent, config, identity)
            )
    return start, identity


def branch_start(config: Config, runtime: Runtime) -> Start | None:
    settings = config.checkpoint
    if settings.branch_from is None:
        return None
    checkpoint, continues = find_checkpoint(settings.branch_from, runtime), settings.branch_mode == "continue"
    if continues and checkpoint.trainer is None:
        raise InputError(f"{checkpoint.folder} is from a hand-written loop, so it has no place in the data.")
    return Start(checkpoint, resumed=False, optimizer=settings.branch_optimizer, continues=continues)


def _require_same_branch(checkpoint: Checkpoint, config: Config, home: Location) -> None:
    """A run with a checkpoint of its own resumes from that, so no other branch may be asked of it."""
    settings, state = config.checkpoint, checkpoint.trainer
    if settings.branch_from is None:
        return
    is_within = f"{follow(settings.branch_from)}/".startswith(f"{home}/")
    if is_within and (settings.dir or settings.branch_mode == "continue"):
        key = "checkpoint.dir" if settings.dir else "run.dir"
        raise InputError(f"The branch would save into its parent, {home}; give it another {key}.")
    then = state.config.get("checkpoint", {}) if state else {}
    if then.get("branch_from") and (mode := then.get("branch_mode", "restart")) != settings.branch_mode:
        raise InputError(
            f"{home} began with checkpoint.branch_mode={mode}; keep that, or use another run.dir."
        )


def _require_skips_ahead(checkpoint: Checkpoint, config: Config) -> None:
    earlier = checkpoint.trainer.config.get("train", {}).get("skip_steps", []) if checkpoint.trainer else []
    for step in config.train.skip_steps:
        if step <= checkpoint.step and step not in earlier:
            raise InputError(
                f"train.skip_steps has step {step}, which {checkpoint.folder} has taken. To pass over it, "
                "branch from an earlier checkpoint with checkpoint.branch_mode=continue."
            )


def _require_unchanged(checkpoint: Checkpoint, changes: str, allowed: bool) -> None:
    if changes and not allowed:
        raise InputError(
            f"{checkpoint.folder} was trained with other settings:\n{changes}\nRestore them, use "
            "another run.dir (and checkpoint.dir, if it is set), or continue with the new ones by setting "
            "checkpoint.allow_changes=true."
        )
    if changes:
        logger.warning("Continuing with changed settings:\n%s", changes)


def _require_never_saved(run_dir: Path, runtime: Runtime) -> None:
    with runtime.raise_on_all_ranks():
        events = read_events(run_dir) if runtime.is_main_process else []
        if steps := [event.step for event in events if event.kind == "checkpoint"]:
            raise InputError(
                f"{run_dir} saved step {steps[-1]}, but its checkpoints are gone. Restore them, or use "
                "another run.dir to start over."
            )


def _set_aside_newer(run_dir: Location, checkpoint: Checkpoint, runtime: Runtime) -> None:
    """The checkpoints after the newest intact one are damaged, and in the way of saving their steps again."""
    with runtime.raise_on_all_ranks():
        for _, folder in reversed(folders.list_checkpoints(run_dir)) if runtime.is_main_process else ():
            if folder == checkpoint.folder:
                break
            logger.warning("Keeping %s as %s.", folder.name, folders.set_aside(folder).name)


def _differences(old: Identity, new: Identity) -> str:
    return "\n".join(
        f"  {key}: was {show(old.get(key))}, is {show(new.get(key))}" for key in _changed(old, new)
    )


def _changed(old: Identity, new: Identity) -> tuple[str, ...]:
    return tuple(key for key in {**old, **new} if old.get(key) != new.get(key))
