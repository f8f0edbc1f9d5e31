"""The training loop."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch.profiler import record_function

from meshwright.data.batches.loader import Batch
from meshwright.errors import RunError
from meshwright.guards.guard import Guard
from meshwright.observe.profiler import Profiler
from meshwright.observe.samples import Sample
from meshwright.step.engine import Engine
from meshwright.step.evaluate import evaluate
from meshwright.step.sample import sample
from meshwright.step.state import capture
from meshwright.train.garbage import collect_garbage, collector_paused
from meshwright.train.reporting import Reporter
from meshwright.train.saving import Saver

logger = logging.getLogger(__name__)
Status = Literal["finished", "stopped", "preempted"]


@dataclass(frozen=True)
class Result:
    status: Status
    """A run is `stopped` by `train.stop_at` or a callback, and `preempted` by a signal. Both are saved."""
    step: int
    metrics: dict[str, Any] = field(default_factory=dict)
    """The last step's line of `metrics.jsonl`. It is empty if this call took no step."""


@dataclass(frozen=True)
class Loop:
    engine: Engine
    saver: Saver
    guard: Guard
    reporter: Reporter
    profiler: Profiler
    saves_frozen: bool
    notify: Callable[..., bool]
    """Calls a method of the callbacks, and returns whether any rank's have asked to stop."""
    prompts: Sequence[str] = ()

    def run(self, last_step: int) -> Result:
        engine, saver = self.engine, self.saver
        engine.optimizers.allocate()
        batches, record = engine.batches(last_step), dict[str, Any]()
        preempted, stopped = False, self.notify("on_start")
        if engine.config.train.eval_at_start and engine.progress.step == 0 and not stopped:
            baseline = self._evaluate(0)
            preempted = baseline is None
            self.reporter.write_baseline(baseline or {})
        with collector_paused():
            while engine.progress.step < last_step and not (preempted or stopped or self._has_stalled):
                with self.profiler.step(engine.progress.step + 1):
                    record, preempted, stopped = self._step(batches, last_step)
        saver.writer.wait()
        engine.runtime.barrier()
        if self._has_stalled:
            logger.info(
                "%d evaluations in a row have not lowered the loss.", engine.progress.stale_evaluations
            )
        is_done = engine.progress.step >= engine.resolved.total_steps or self._has_stalled
        return Result(
            "finished" if is_done else "preempted" if preempted else "stopped", engine.progress.step, record
        )

    @property
    def _has_stalled(self) -> bool:
        patience = self.engine.config.train.patience
        return patience is not None and self.engine.progress.stale_evaluations >= patience

    def _step(self, batches: Iterator[Batch], last_step: int) -> tuple[dict[str, Any], bool, bool]:
        """Take one step. Return its metrics, whether a signal ends the run, and whether a callback does."""
        engine, saver, guard = self.engine, self.saver, self.guard
        step = engine.progress.step + 1
        with self._phase(step, "data"):
            batch = next(batches)
        with self._phase(step, "forward and backward"):
            queued = engine.compute_gradients(batch, lambda: (guard.stop_requested, saver.time_is_up()))
        with self._phase(step, "optimizer"):
            engine.update(queued)
        collect_garbage(step)  # An accelerator is still busy with the step.
        with self._phase(step, "forward and backward"):
            totals = queued.on_host
            record = engine.finish_step(batch, totals)
        preempted, by_time = totals.flags
        if self._evaluates(step):
            if (evaluated := self._evaluate(step)) is None:
                logger.warning("Step %d is not evaluated, so that it is saved in time.", step)
                preempted = True
            record |= evaluated or {}
        record = self.reporter.write(record)
        guard.check_step(step, totals.is_finite)
        stopped = self.notify("on_step", record)
        with self._phase(step, "checkpoint"):
            saver.writer.poll()
            is_due = saver.retention.due(
                step, eval_loss=record.get("eval/loss"), by_time=by_time, skipped=not totals.is_finite
            )
            if is_due or preempted or stopped or step == last_step or self._has_stalled:
                stopped |= self._save(step, record.get("eval/loss"), totals.is_finite)
        return record, preempted, stopped

    @contextmanager
    def _phase(self, step: int, name: str) -> Iterator[None]:
        self.guard.phase(step, name)
        with self.reporter.timing(name.replace(" and ", "_")), record_function(name):
            yield

    def _evaluates(self, step: int) -> bool:
        every, resolved = self.engine.config.train.eval_every, self.engine.resolved
        return bool(resolved.datasets.eval or self.prompts) and (
            step == resolved.total_steps or (every > 0 and step % every == 0)
        )

    def _evaluate(self, step: int) -> dict[str, float] | None:
        """Evaluate and write the samples. It returns None if a signal interrupts either."""
        engine, interrupts = self.engine, partial(self._interrupts_evaluation, step)
        with self._phase(step, "evaluation"):
            if (evaluated := evaluate(engine, interrupts)) is None:
                return None
            if settings := engine.config.samples:
                if (
                    texts := sample(engine, self.prompts, settings, engine.config.train.seed, interrupts)
                ) is None:
                    return None
                self.reporter.write_samples(step, list(map(Sample, self.prompts, texts)))
        if evaluated:
            engine.progress.note_evaluation(evaluated["eval/loss"])
            self.notify("on_evaluation", evaluated)
        return evaluated

    def _interrupts_evaluation(self, step: int) -> bool:
        self.guard.phase(step, "evaluation")
        collect_garbage()
        return self.engine.runtime.on_any_rank(self.guard.stop_requested)

    def _save(self, step: int, eval_loss: float | None, was_applied: bool) -> bool:
        """Save, and return whether a callback asks to stop. A skipped step's weights are checked first."""
        if not was_applied:  # The weights may be why the gradient was not finite.
            is_sound = all(
                bool(torch.isfinite(shard.local).all()) for shard in self.engine.model.weights.parameters
            )
            if not self.engine.runtime.all_reduce(is_sound, "min"):
                raise RunError(f"The weights are not finite after step {step}, so they were not saved.")
        self.reporter.sync()
        shards, state = capture(self.engine, self.saves_frozen)
        state = replace(state, trackers=self.reporter.trackers.state())
        self.saver.save(step, shards, vars(state), eval_loss=eval_loss)
        return self.notify("on_checkpoint", step)
