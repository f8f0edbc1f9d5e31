"""The training loop."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch.profiler import record_function

from meshwright.data.batches.loader import Lookahead
from meshwright.errors import InputError, RunError
from meshwright.guards.failures import PeerRaised, is_lost_peer
from meshwright.guards.guard import Guard
from meshwright.guards.pace import Pace
from meshwright.observe.profiler import Profiler
from meshwright.observe.samples import Sample
from meshwright.step.engine import Engine
from meshwright.step.evaluate import evaluate, raise_together
from meshwright.step.sample import sample
from meshwright.step.state import capture
from meshwright.step.totals import Totals
from meshwright.train.garbage import collect_garbage, collector_paused
from meshwright.train.lock import Lease
from meshwright.train.reporting import Reporter
from meshwright.train.rollback import Rollback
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
    pace: Pace
    lease: Lease
    saves_frozen: bool
    notify: Callable[..., bool]
    """Calls a method of the callbacks, and returns whether any rank's have asked to stop."""
    prompts: Sequence[str] = ()

    def run(self, last_step: int) -> Result:
        engine, saver = self.engine, self.saver
        engine.optimizers.allocate()
        batches = Lookahead(engine.batches(last_step), engine.resolved.datasets.corpus is not None)
        record = dict[str, Any]()
        preempted, stopped = False, self.notify("on_start")
        if engine.config.train.eval_at_start and engine.progress.step == 0 and not stopped:
            baseline = self._evaluate(0)
            preempted = baseline is None
            self.reporter.write_baseline(baseline or {})
        if engine.progress.step and self._has_nowhere_to_go_back and not stopped:  # A branch that continues.
            with self._phase(engine.progress.step, "checkpoint"):
                stopped = self._save(engine.progress.step, None, True)
        with collector_paused():
            while engine.progress.step < last_step and not (preempted or stopped or self._has_stalled):
                with self.profiler.step(engine.progress.step + 1):
                    record, preempted, stopped = self._step(batches, last_step)
        saver.writer.wait()
        engine.runtime.barrier()
        if self._has_stalled:
            cause = f"{engine.progress.stale_evaluations} evaluations in a row have not lowered the loss"
            logger.info("%s.", cause)
            self.reporter.note("finish", f"finished, since {cause}")
        is_done = engine.progress.step >= engine.resolved.total_steps or self._has_stalled
        return Result(
            "finished" if is_done else "preempted" if preempted else "stopped", engine.progress.step, record
        )

    @property
    def _has_stalled(self) -> bool:
        patience = self.engine.config.train.patience
        return patience is not None and self.engine.progress.stale_evaluations >= patience

    def _step(self, batches: Lookahead, last_step: int) -> tuple[dict[str, Any], bool, bool]:
        """Take one step. Return its metrics, whether a signal ends the run, and whether a callback does."""
        engine, saver, guard = self.engine, self.saver, self.guard
        step = engine.progress.step + 1

        def flags() -> tuple[bool, ...]:
            return guard.stop_requested, saver.time_is_up(), self.pace.is_due, batches.next_fails()

        with self._phase(step, "data"):
            batch = batches.take()
        with self._phase(step, "forward and backward"):
            queued = engine.compute_gradients(batch, flags)
        with self._phase(step, "optimizer"):
            engine.update(queued)
        collect_garbage(step)  # An accelerator is still busy with the step.
        with self._phase(step, "forward and backward"):
            totals = queued.on_host
            record = engine.finish_step(batch, totals)
        guard.end_if_replaced()
        self._steer(step, totals)
        preempted, by_time, compares_pace, has_no_data = totals.flags
        if compares_pace:
            self.pace.compare()
        with self._saving_on_failure(record):
            if has_no_data:
                raise_together(batches.failure, engine.runtime)
            if self._evaluates(step):
                if (evaluated := self._evaluate(step)) is None:
                    logger.warning("Step %d is not evaluated, so that it is saved in time.", step)
                    preempted = True
                record |= evaluated or {}
        guard.end_if_replaced()
        record = self.reporter.write(record)
        guard.check_step(step, totals.is_finite or bool(engine.course.planned(step)))
        stopped = self.notify("on_step", record)
        with self._phase(step, "checkpoint"), self._following_the_folder(step):
            loss = record.get("eval/loss")
            is_doubtful = not totals.is_finite or self._may_roll_back
            by_time |= self._has_nowhere_to_go_back
            is_due = saver.is_due(step, eval_loss=loss, by_time=by_time, skipped=is_doubtful)
            if is_due or preempted or stopped or step == last_step or self._has_stalled:
                if engine.runtime.on_any_rank(self.lease.has_moved()):
                    raise RunError("The run's folder has moved.")
                stopped |= self._save(step, loss, totals.is_finite)
        return record, preempted, stopped

    @property
    def _has_nowhere_to_go_back(self) -> bool:
        return bool(self.engine.config.train.rollback) and not self.saver.has_saved

    @property
    def _may_roll_back(self) -> bool:
        return bool(self.engine.config.train.rollback and self.engine.progress.course.streak)

    def _steer(self, step: int, totals: Totals) -> None:
        """Record what was decided about the step, and raise if the run must go back."""
        course = self.engine.course
        for first, last in course.state.passed:
            if step == first:
                self.reporter.note("rollback", f"rolled back to pass over steps {first} to {last}")
        if not totals.is_applied and not any(first <= step <= last for first, last in course.state.passed):
            self.reporter.note("skip", f"skipped, since {self.engine.why_skipped(totals)}")
        if steps := course.observe(step, totals.loss, totals.grad_norm, totals.is_passed):
            self.saver.writer.wait()
            self.reporter.note("notice", f"steps {steps[1]} to {step} went wrong, and call for a rollback")
            raise Rollback(steps, course.state.passed)

    @contextmanager
    def _saving_on_failure(self, record: dict[str, Any]) -> Iterator[None]:
        """The step is sound, whatever fails after it. It can be saved if all ranks get here."""
        try:
            yield
        except Exception as error:
            if not is_lost_peer(error) or isinstance(error, PeerRaised):
                with suppress(Exception):  # The first failure is the one to report.
                    self.saver.writer.meet()
                    self.reporter.write(record)
                    self._save(record["step"], None, "skipped" not in record)
                    self.saver.writer.wait()
            raise

    @contextmanager
    def _following_the_folder(self, step: int) -> Iterator[None]:
        """If a save fails because the run's folder was renamed, save there and stop."""
        runtime = self.engine.runtime
        try:
            yield
        except RunError as error:
            if is_lost_peer(error) or not runtime.on_any_rank(self.lease.has_moved()):
                raise
            found = self.lease.find_folder() if runtime.is_main_process else None
            folder = runtime.all_gather_objects(found)[0] or self.lease.folder
            self.lease.folder = folder
            self.saver.move_to(folder)
            self._save(step, None, False)
            self.saver.writer.wait()
            raise InputError(
                f"{self.engine.config.run.dir} was renamed or removed during the run. Step {step} is saved "
                f"in {folder}; continue with run.dir={folder}."
            ) from None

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
        self.saver.save(step, shards, asdict(state), eval_loss=eval_loss, prunes=not self._may_roll_back)
        return self.notify("on_checkpoint", step)
