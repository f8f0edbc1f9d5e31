"""The job that took a step of a stored run, what it logged, and the checkpoint from before."""

import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from meshwright.checkpoint.folders import list_checkpoints
from meshwright.checkpoint.home import follow, local_run
from meshwright.checkpoint.store import open_checkpoint
from meshwright.config import Config, DistributedConfig, load_config
from meshwright.config.load import override
from meshwright.errors import InputError
from meshwright.job.resolve import Resolved
from meshwright.job.stored import stored_config
from meshwright.observe import history
from meshwright.observe.events import read_events
from meshwright.runtime.urls import locate
from meshwright.step.progress import Progress, indices_from

_CHANGED = "The job changed between steps {} and {}, and no checkpoint from then is left to replay from."


@dataclass(frozen=True)
class Replay:
    config: Config
    step: int
    logged: dict[int, dict[str, Any]]
    """The run's lines of metrics, from the checkpoint on."""
    before: str | None
    """The newest checkpoint before the step. Without one, the replay begins as the run did."""
    witness: str | None
    """The checkpoint that records the job: the first from the step on, or else the last."""
    arithmetic: dict[str, Any]
    """What the job says of its dtypes, for a run that has no checkpoint to tell."""


def open_replay(path: str, step: int, overrides: Sequence[str]) -> Replay:
    folder = local_run(locate(path))
    if not (folder / history.FILE).is_file():
        raise InputError(f"{path} is not a run's folder: it has no {history.FILE}.")
    saved = list_checkpoints(follow(path))
    start, before = next(((s, str(f)) for s, f in reversed(saved) if s < step), (0, None))
    after = next((str(f) for s, f in saved if s >= step), None)
    logged = {line["step"]: line for line in history.read_history(folder) if start < line["step"] <= step}
    if step not in logged:
        raise InputError(f"{path} has not logged a step {step}.")
    config = stored_config(open_checkpoint(after)) if after else load_config(folder / "config.toml")
    # The files that a run keeps are for opening its model. Its data was prepared with the originals.
    if after and (state := open_checkpoint(after).trainer):
        config = config.replace(data={k: state.config["data"].get(k) for k in ("tokenizer", "chat_template")})
    events = read_events(folder)
    starts = [event for event in events if event.kind == "start"]
    if parents := [event.text for event in starts if event.text]:  # A run's folder means a newer one by now.
        config = config.replace(checkpoint={"branch_from": parents[-1]})
    end = next(
        (s for s, _ in saved if s >= step), max(line["step"] for line in history.read_history(folder)) + 1
    )
    if any(event.kind == "change" and start < event.step < end for event in events):
        raise InputError(_CHANGED.format(start, end))
    if before and after:  # The first release wrote no such event.
        one, later = open_checkpoint(before), open_checkpoint(after)
        if one.run.identity != later.run.identity and any(
            start < event.step < later.step for event in starts
        ):
            raise InputError(_CHANGED.format(start, later.step))
    layout = config.distributed
    dtype = {"auto": "float32" if layout.device == "cpu" else "bfloat16"}.get(
        layout.param_dtype, layout.param_dtype
    )
    arithmetic = {"distributed.param_dtype": dtype, "train.float8": config.train.float8}
    config = config.model_copy(update={"distributed": DistributedConfig()}).replace(
        train={"compile": False, "float8": None},
        code={"callbacks": [], "trackers": []},
        checkpoint={"allow_changes": False},
    )
    changed = override(config, overrides)
    for key in ("skip_steps", "skip_spikes", "rollback"):
        if getattr(changed.train, key) != getattr(config.train, key):
            raise InputError(
                f"train.{key} would have no effect: a replay passes over the steps that the run did."
            )
    return Replay(changed, step, logged, before, after or before, arithmetic)


def require_same(recorded: dict[str, Any], now: dict[str, Any], replay: Replay) -> None:
    """Only the arithmetic may differ from the run's, or a difference would say nothing of the hardware."""
    now, free = json.loads(json.dumps(now)), ("dtype", "float8", "fp32_main_params")
    changed = [key for key in now if recorded.get(key) != now[key] and not key.endswith(free)]
    if changed and not replay.config.checkpoint.allow_changes:
        raise InputError(
            f"The replay would not be the job that {replay.witness} records, since these differ: "
            f"{', '.join(changed)}. Restore them, or set checkpoint.allow_changes=true."
        )


def require_same_order(progress: Progress, resolved: Resolved, replay: Replay) -> None:
    """From `progress`, the job must reach the place in the data that a later checkpoint records."""
    later = open_checkpoint(replay.witness).trainer if replay.witness else None
    if later and later.step >= replay.step and not replay.config.checkpoint.allow_changes:
        last = deque(indices_from(progress, resolved, later.step), 1)
        if last and last[0].position != later.position:
            raise InputError(_CHANGED.format(progress.step, later.step))
