"""A run's checkpoints: which one it starts from, when it saves, and what it keeps."""

import errno
import json
import logging
import math
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
from filelock import FileLock, Timeout

from meshwright.checkpoint import folders
from meshwright.checkpoint.manifest import RunRecord
from meshwright.checkpoint.snapshot import Snapshot
from meshwright.checkpoint.store import Checkpoint, find_checkpoint, newest_whole
from meshwright.checkpoint.writing import write_checkpoint
from meshwright.config import Config
from meshwright.config.paths import expanded
from meshwright.errors import InputError, RunError
from meshwright.job.identity import recorded_identity
from meshwright.observe.events import Event, read_events, record_event
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Shard
from meshwright.step.state import Start

logger = logging.getLogger(__name__)
LOCK_PATIENCE_SEC = 3  # A job that was just killed takes a moment to let go.
_BEST = "best"
_BRANCH = "checkpoint.branch_from"


class Saver:
    """Holds the run's folder and writes its checkpoints in the background.

    Every rank makes the same calls in the same order; only `time_is_up` is local.
    """

    def __init__(self, config: Config, runtime: Runtime, total_steps: int) -> None:
        self._settings, self._runtime, self._total_steps = config.checkpoint, runtime, total_steps
        self._config, self._dir = config, expanded(config.run.dir).absolute()
        keeps_stable = config.schedule.name == "wsd" and config.checkpoint.keep_before_decay
        self._before_decay = config.schedule.decay_start(total_steps) if keeps_stable else None
        self._identity: dict[str, Any] = {}
        self._kept: dict[str, list[str]] = {}  # Why each step is kept for good; JSON's keys are text.
        self._best_loss: float | None = None
        self._saved_step: int | None = None
        self._saved_at = time.monotonic()
        self._is_owed = False
        self._snapshot = Snapshot()
        self._group: dist.ProcessGroup | None = None
        self._writer: threading.Thread | None = None
        self._failure: Exception | None = None
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as resources:
            with self._runtime.raise_on_all_ranks():
                if self._runtime.is_main_process:
                    _lock(self._dir, resources)
                    folders.remove_scratch(self._dir)
            if self._runtime.is_distributed:  # A thread that shared the step's group would deadlock it.
                timeout = timedelta(seconds=self._runtime.layout.timeout_sec)
                self._group = dist.new_group(backend="gloo", timeout=timeout)
                resources.callback(dist.destroy_process_group, self._group)
            self._resources = resources.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._resources:
            if error is None:
                self.wait()
            elif self._writer is not None and not isinstance(error, KeyboardInterrupt):
                self._writer.join()  # Its snapshot is from before the error.
        self._snapshot = Snapshot()

    def start(self, identity: dict[str, Any]) -> Start | None:
        """The run's newest whole checkpoint, or else the one it branches from, or else None.

        `identity` maps the name of each setting that decides the result to its JSON value.
        """
        self._identity, self._saved_at = json.loads(json.dumps(identity)), time.monotonic()
        self._identity[_BRANCH] = self._settings.branch_from
        self._require_one_job()
        if checkpoint := newest_whole(self._dir, self._runtime):
            self._resume(checkpoint)
            return Start(checkpoint, resumed=True, optimizer=True)
        self._require_never_saved()
        if self._settings.branch_from is None:
            return None
        checkpoint = find_checkpoint(self._settings.branch_from, self._runtime)
        return Start(checkpoint, resumed=False, optimizer=self._settings.branch_optimizer)

    def time_is_up(self) -> bool:
        """By this rank's clock. The ranks must agree on it before they pass it to `due`."""
        minutes = self._settings.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def due(
        self, step: int, *, eval_loss: float | None = None, by_time: bool = False, skipped: bool = False
    ) -> bool:
        """A regular save waits for a step that is not `skipped`, so that it prunes no sounder checkpoint."""
        regular = by_time or self._is_owed or _is_multiple(step, self._settings.every)
        self._is_owed = regular and skipped
        return (
            (regular and not skipped)
            or step == self._total_steps
            or bool(self._reasons_to_keep(step, eval_loss))
        )

    def save(
        self, step: int, shards: Sequence[Shard], state: dict[str, Any], *, eval_loss: float | None = None
    ) -> None:
        """Copy the shards and return while they are written. A step that is saved already is left alone."""
        if step == self._saved_step:
            return
        self.wait()
        began = time.monotonic()
        if _BEST in (reasons := self._reasons_to_keep(step, eval_loss)):
            others = {key: [reason for reason in why if reason != _BEST] for key, why in self._kept.items()}
            self._kept, self._best_loss = {key: why for key, why in others.items() if why}, eval_loss
        if reasons:
            self._kept[str(step)] = reasons
        run = RunRecord(
            self._identity, self._kept, self._best_loss, eval_loss, self._runtime.layout.describe()
        )
        state = json.loads(json.dumps({**state, "step": step}))
        last = step == self._total_steps  # Nothing is left to overlap with, so spare the memory.
        copies = shards if last else self._snapshot.take(shards)
        self._saved_step, self._saved_at = step, began
        self._writer = threading.Thread(target=self._write, args=(step, copies, state, run), daemon=True)
        self._writer.start()
        if last:
            self.wait()

    def poll(self) -> None:
        """Raise, at the same step on every rank, if a write has failed. Communicates only during a write."""
        if self._writer is not None and not self._runtime.on_any_rank(self._writer.is_alive()):
            self.wait()

    def wait(self) -> None:
        """Return once the last save is committed."""
        if self._writer is not None:
            self._writer.join()
        failure, self._writer, self._failure = self._failure, None, None
        if failure is not None:
            self._saved_step = None
            raise failure

    def _require_one_job(self) -> None:
        """Each node reads the job file by itself, and someone may have edited it in between."""
        saving = {f"checkpoint.{key}": value for key, value in self._settings.model_dump(mode="json").items()}
        jobs = self._runtime.all_gather_objects(self._identity | saving)
        for rank, job in enumerate(jobs):
            if changes := _differences(jobs[0], job):
                raise InputError(f"Rank {rank} was started with other settings than rank 0:\n{changes}")

    def _require_never_saved(self) -> None:
        with self._runtime.raise_on_all_ranks():
            events = read_events(self._dir) if self._runtime.is_main_process else []
            if steps := [event.step for event in events if event.kind == "checkpoint"]:
                raise InputError(
                    f"{self._dir} saved step {steps[-1]}, but its checkpoints are gone. Restore them, or use "
                    "another run.dir to start over."
                )

    def _resume(self, checkpoint: Checkpoint) -> None:
        recorded = recorded_identity(checkpoint, self._identity, self._config, self._runtime.device)
        self._identity[_BRANCH] = self._identity[_BRANCH] or recorded.get(_BRANCH)
        if changes := _differences(recorded, self._identity):
            if not self._settings.allow_changes:
                raise InputError(
                    f"{checkpoint.folder} was trained with other settings:\n{changes}\nRestore them, use "
                    "another run.dir, or continue with the new ones by setting checkpoint.allow_changes=true."
                )
            logger.warning("Continuing with changed settings:\n%s", changes)
        self._saved_step = checkpoint.step
        self._kept, self._best_loss = checkpoint.run.kept, checkpoint.run.best_loss
        with self._runtime.raise_on_all_ranks():
            if self._runtime.is_main_process:
                for _, folder in reversed(folders.list_checkpoints(self._dir)):
                    if folder == checkpoint.folder:
                        break
                    logger.warning("Keeping %s as %s.", folder.name, folders.set_aside(folder).name)

    def _reasons_to_keep(self, step: int, eval_loss: float | None = None) -> list[str]:
        settings, best = self._settings, math.inf if self._best_loss is None else self._best_loss
        holds = {
            "milestone": step in settings.milestones or _is_multiple(step, settings.keep_every),
            "before decay": step == self._before_decay,
            _BEST: settings.keep_best and eval_loss is not None and eval_loss < best,
        }
        return [reason for reason, true in holds.items() if true]

    def _write(self, step: int, shards: Sequence[Shard], state: dict[str, Any], run: RunRecord) -> None:
        folder = folders.checkpoint_folder(self._dir, step)
        try:
            write_checkpoint(folder, shards, state, self._runtime, run=run, group=self._group)
        except Exception as error:
            self._failure = error
            return
        seconds = time.monotonic() - self._saved_at
        logger.info("Saved %s in %.1f s.", folder.name, seconds)
        if seconds > self._settings.grace_sec:
            logger.warning(
                "That save took longer than checkpoint.grace_sec=%g. A scheduler that kills the job so soon "
                "after its signal would lose the steps since the checkpoint before.",
                self._settings.grace_sec,
            )
        if self._runtime.is_main_process:
            record_event(self._dir, Event("checkpoint", step, self._runtime.layout.describe()))
            self._prune()

    def _prune(self) -> None:
        for step, folder in folders.list_checkpoints(self._dir)[: -self._settings.keep]:
            if str(step) not in self._kept and not self._reasons_to_keep(step):
                try:
                    folders.remove(folder)
                except OSError as error:
                    logger.warning("Could not remove %s: %s.", folder, error.strerror)


def _lock(run_dir: Path, resources: ExitStack) -> None:
    """The kernel holds this lock for a process, so a dead job leaves none behind."""
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        # A marker file in place of the lock would outlive a job that died on another host.
        resources.enter_context(
            FileLock(run_dir / ".lock", LOCK_PATIENCE_SEC, thread_local=False, fallback_to_soft=False)
        )
    except Timeout:
        raise InputError(f"A live job is using {run_dir}; stop it, or use another run.dir.") from None
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"run.dir={str(run_dir)!r} is a file, or lies within one; give a folder.") from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise RunError(f"Cannot use run.dir={str(run_dir)!r}: {error.strerror}.") from None
        logger.warning("The file system of %s has no locks: nothing keeps a second job out of it.", run_dir)


def _is_multiple(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)


def _differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    def show(value: Any) -> str:
        return "not set" if value is None else json.dumps(value, ensure_ascii=False)[:200]

    changed = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return "\n".join(f"  {key}: was {show(old.get(key))}, is {show(new.get(key))}" for key in changed)
