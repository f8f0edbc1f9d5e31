"""The job that took a step of a stored run, what it logged, and the checkpoint from before."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from meshwright.checkpoint.folders import list_checkpoints
from meshwright.checkpoint.home import follow, local_run
from meshwright.checkpoint.store import open_checkpoint
from meshwright.config import Config, DistributedConfig, load_config
from meshwright.config.load import override
from meshwright.errors import InputError
from meshwright.job.stored import stored_config
from meshwright.observe import history
from meshwright.runtime.urls import locate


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
    config = config.model_copy(update={"distributed": DistributedConfig()}).replace(
        train={"compile": False, "float8": None},
        code={"callbacks": [], "trackers": []},
        checkpoint={"allow_changes": False},
    )
    return Replay(override(config, overrides), step, logged, before, after or before)


def require_same(recorded: dict[str, Any], now: dict[str, Any], replay: Replay) -> None:
    """Only the arithmetic may differ from the run's, or a difference would say nothing of the hardware."""
    now, free = json.loads(json.dumps(now)), ("dtype", "float8", "fp32_main_params")
    changed = [key for key in now if recorded.get(key) != now[key] and not key.endswith(free)]
    if changed and not replay.config.checkpoint.allow_changes:
        raise InputError(
            f"The replay would not be the job that {replay.witness} records, since these differ: "
            f"{', '.join(changed)}. Restore them, or set checkpoint.allow_changes=true."
        )
