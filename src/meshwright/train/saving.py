"""Saving a step of a run: a snapshot, a write in the background, and then pruning."""

import copy
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from meshwright.checkpoint.background import BackgroundWriter
from meshwright.checkpoint.folders import checkpoint_folder, list_checkpoints
from meshwright.checkpoint.home import HISTORY, KEPT, store_of, upload_run
from meshwright.checkpoint.manifest import RunRecord
from meshwright.checkpoint.retention import Retention, prune
from meshwright.checkpoint.snapshot import Snapshot
from meshwright.checkpoint.store import Checkpoint
from meshwright.checkpoint.writing import write_checkpoint
from meshwright.config import Config
from meshwright.config.paths import expanded
from meshwright.errors import InputError, RunError
from meshwright.job.identity import Identity
from meshwright.observe.events import Event, record_event
from meshwright.runtime.shards import Shard

logger = logging.getLogger(__name__)


class Saver:
    """Saves a run's steps. Every rank makes the same calls in the same order, except `time_is_up`."""

    def __init__(
        self,
        config: Config,
        writer: BackgroundWriter,
        total_steps: int,
        identity: Identity,
        resumed: Checkpoint | None = None,
        *,
        held_out: dict[str, Any] | None = None,
        require_lease: Callable[[], None] = lambda: None,
    ) -> None:
        self.writer = writer
        self.retention = Retention(config, total_steps, resumed.run if resumed else RunRecord())
        self._settings, self._dir = config.checkpoint, expanded(config.run.dir).absolute()
        self._store, self._held_out, self._require_lease = store_of(config), held_out, require_lease
        if self._store is not None:  # The ranks wait for each other's writes for up to the whole timeout.
            self._store = replace(self._store, patience=config.distributed.timeout_sec / 2)
        self._to_upload: tuple[str, ...] = (*HISTORY, KEPT)
        self._total_steps, self._identity, self._snapshot = total_steps, identity, Snapshot()
        self._saved_step, self._saved_at = resumed.step if resumed else None, time.monotonic()

    @property
    def has_saved(self) -> bool:
        return self._saved_step is not None

    def is_due(self, step: int, *, eval_loss: float | None, by_time: bool, skipped: bool) -> bool:
        """A collective call. A regular save does not wait for a store: it is made once that is free."""
        is_busy = self.writer.poll() and self._store is not None
        return self.retention.due(step, eval_loss=eval_loss, by_time=by_time, skipped=skipped or is_busy)

    def move_to(self, folder: Path) -> None:
        """Follow a run's folder that was renamed. A write that this has cut short is given up."""
        with suppress(RunError):
            self.writer.wait()
        self._dir = folder
        self._saved_step = max((step for step, _ in list_checkpoints(self._store or folder)), default=None)

    def time_is_up(self) -> bool:
        """Whether a save is due by this rank's clock. The ranks must agree before they act on it."""
        minutes = self._settings.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def save(
        self,
        step: int,
        shards: Sequence[Shard],
        state: dict[str, Any],
        *,
        eval_loss: float | None = None,
        prunes: bool = True,
    ) -> None:
        """Copy the shards and return while they are written. A step that is saved already is left alone."""
        if step == self._saved_step:
            return
        self.writer.wait()  # The last write still reads the snapshot's memory.
        self._saved_step, self._saved_at = step, time.monotonic()
        retention, layout = self.retention, self.writer.runtime.layout.describe()
        retention.note_save(step, eval_loss)
        run = RunRecord(
            self._identity, retention.kept, retention.best_loss, eval_loss, layout, held_out=self._held_out
        )
        is_last = step == self._total_steps  # Nothing is left to overlap with, so spare the memory.
        copies = shards if is_last else self._snapshot.take(shards)
        self.writer.start(
            partial(self._write, step, copies, copy.deepcopy({**state, "step": step}), run, prunes)
        )
        if is_last:
            self.writer.wait()

    def _write(
        self, step: int, shards: Sequence[Shard], state: dict[str, Any], run: RunRecord, prunes: bool
    ) -> None:
        folder, runtime = checkpoint_folder(self._store or self._dir, step), self.writer.runtime
        write_checkpoint(
            folder,
            shards,
            state,
            runtime,
            run=run,
            group=self.writer.group,
            before_commit=self._before_commit,
        )
        seconds = time.monotonic() - self._saved_at
        logger.info("Saved %s in %.1f s.", folder.name, seconds)
        if seconds > self._settings.grace_sec:
            logger.warning(
                "That save took longer than checkpoint.grace_sec=%g. A scheduler that kills the job so soon "
                "after its signal would lose the steps since the checkpoint before.",
                self._settings.grace_sec,
            )
        if runtime.is_main_process:
            record_event(self._dir, Event("checkpoint", step, run.layout))
            try:  # A failure here would be raised on this rank alone, and the next save makes up for it.
                if self._store is not None:
                    upload_run(self._dir, self._store, ("events.jsonl",))
                if prunes:
                    prune(self._store or self._dir, step, self._settings.keep, self.retention.is_kept)
            except (InputError, RunError) as error:
                logger.warning("%s", error)

    def _before_commit(self) -> None:
        """A store gets the history first, so that no checkpoint there is ahead of it."""
        self._require_lease()
        if self._store is not None:
            upload_run(self._dir, self._store, self._to_upload)
            self._to_upload = HISTORY
            self._require_lease()
