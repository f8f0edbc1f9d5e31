"""The trainer: a job from its config and the user's objects to a finished run."""

import atexit
import gc
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from meshwright.checkpoint.background import BackgroundWriter
from meshwright.checkpoint.folders import list_checkpoints
from meshwright.checkpoint.home import home_of
from meshwright.checkpoint.store import find_checkpoint
from meshwright.config.explain import validate
from meshwright.config.load import ConfigLike, as_config
from meshwright.config.samples import Sampling
from meshwright.data.batches.agreement import check_same_data
from meshwright.data.batches.datasets import Data, from_user
from meshwright.data.read.prompts import read_prompts
from meshwright.errors import InputError
from meshwright.export.run import check_export, export_run
from meshwright.guards.guard import Guard
from meshwright.guards.pace import Pace
from meshwright.job.card import job_card
from meshwright.job.code import Code
from meshwright.job.fill import require_same_scale
from meshwright.job.frozen import reference_origin, require_same_draw, require_same_frozen
from meshwright.job.identity import identity
from meshwright.job.resolve import resolve
from meshwright.job.stored import keep_files, require_same_model
from meshwright.models.provider import ModelProvider
from meshwright.observe.callbacks import Callback
from meshwright.observe.console import logging_to
from meshwright.observe.profiler import Profiler
from meshwright.observe.services import named_trackers
from meshwright.observe.trackers import Tracker, Trackers
from meshwright.optim.optimizers import OptimizerFactory, ScheduleFactory
from meshwright.runtime.session import Runtime, start_runtime
from meshwright.step.engine import Engine
from meshwright.step.evaluate import evaluate, predict
from meshwright.step.sample import check_can_sample, sample, start_drafts
from meshwright.step.state import Start, restore, saves_frozen, whole_weights
from meshwright.tasks.task import Task
from meshwright.train.check import check_layout
from meshwright.train.lock import Lease, holding_run
from meshwright.train.loop import Loop, Result
from meshwright.train.reporting import Reporter, log_opening
from meshwright.train.resume import branch_start, find_start
from meshwright.train.rollback import Rollback, roll_back
from meshwright.train.saving import Saver

logger = logging.getLogger(__name__)


class Trainer:
    """Make a trainer on every rank and call the same methods on all. The config gives what you leave out."""

    def __init__(
        self,
        config: ConfigLike = None,
        *,
        model: nn.Module | ModelProvider | Callable[..., nn.Module | ModelProvider] | None = None,
        task: Task | Callable[..., Task] | None = None,
        data: Any = None,
        optimizer: OptimizerFactory | None = None,
        schedule: ScheduleFactory | None = None,
        callbacks: Sequence[Callback] = (),
        trackers: Sequence[Tracker] = (),
        runtime: Runtime | None = None,
    ) -> None:
        """`config` may also be a job file or a dict of sections. `data` is a `Data` or a dataset."""
        config = as_config(config)
        if runtime is not None and not config.distributed.model_fields_set:
            config = config.model_copy(update={"distributed": runtime.layout})
        if runtime is not None and runtime.layout != config.distributed.resolve(runtime.world_size):
            raise InputError("The runtime was started with another [distributed] section than the job's.")
        self._owns_runtime = runtime is None
        self.runtime = runtime or start_runtime(config)
        self._engine: Engine | None = None
        self._stop_requested = False
        try:
            with logging_to(None, self.runtime.rank), self.runtime.raise_on_all_ranks():
                code = Code(model, task, data, optimizer, schedule, callbacks, trackers)
                self._resolved = resolve(config, self.runtime.world_size, code, self.runtime.is_main_process)
            self.runtime.require_same(job_card(self._resolved))
            check_same_data(
                self._resolved.datasets, self.runtime, config.train.seed, self._resolved.total_samples
            )
            # Some ranks may have been given no callbacks, and must still learn of a stop.
            self._has_callbacks = any(self.runtime.all_gather_objects(bool(self._resolved.code.callbacks)))
        except BaseException:
            self.close()
            raise
        self.config = self._resolved.config
        if self._owns_runtime and self.runtime.is_distributed:
            atexit.register(self.close)

    @property
    def step(self) -> int:
        """The steps taken so far."""
        return 0 if self._engine is None else self._engine.progress.step

    def fit(self) -> Result:
        """Train to the end, from the run folder's newest checkpoint if it has one."""
        config, runtime, total = self.config, self.runtime, self._resolved.total_steps
        if not self._resolved.datasets.sources:
            raise InputError("There is nothing to train on: give data.train.")
        last_step, self._stop_requested, self._engine = min(config.train.stop_at or total, total), False, None
        with ExitStack() as stack:
            stack.enter_context(logging_to(None, runtime.rank))
            guard = stack.enter_context(Guard(config, runtime))
            lease = stack.enter_context(holding_run(config, runtime))
            guard.obey(lease.is_replaced)
            writer = stack.enter_context(BackgroundWriter(runtime))
            stack.enter_context(logging_to(Path(config.run.dir), runtime.rank))
            guard.phase(0, "setup")
            with runtime.raise_on_all_ranks():
                check_export(self._resolved)
                chosen, prompts = self._choose_trackers(), self._check_evaluation()
            check_layout(self._resolved, runtime)
            passed: list[tuple[int, int]] = []
            while True:
                try:
                    result = self._train(last_step, guard, lease, writer, chosen, prompts, passed)
                    break
                except Rollback as request:
                    passed, self._engine = roll_back(request, config, runtime, lease.require), None
                gc.collect()
                guard.phase(0, "setup")
                guard.check_step(0, True)
            logger.info("%s at step %d of %d.", result.status.capitalize(), result.step, total)
            if result.status == "finished" and config.export.dir is not None:
                guard.phase(result.step, "export")
                options = config.export.model_dump(exclude={"dir"})
                export_run(
                    home_of(config), config.export.dir, runtime=runtime, resolved=self._resolved, **options
                )
            self._notify("on_end", result)
        return result

    def _train(
        self,
        last_step: int,
        guard: Guard,
        lease: Lease,
        writer: BackgroundWriter,
        chosen: list[Tracker],
        prompts: list[str],
        passed: list[tuple[int, int]],
    ) -> Result:
        """Run the loop from the newest checkpoint. `passed` is what a rollback has decided."""
        config, runtime, total = self.config, self.runtime, self._resolved.total_steps
        engine = Engine(self._resolved, runtime)
        log_opening(engine)
        wanted = identity(self._resolved, runtime.dtype, reference_origin(self._resolved, runtime))
        start, recorded = find_start(config, runtime, wanted, is_rollback=bool(passed))
        if start is not None and start.continues:
            require_same_draw(self._resolved, start.checkpoint)
        resumed = start.checkpoint if start and start.resumed else None
        held_out = self._resolved.datasets.held_out
        saver = Saver(
            config, writer, total, recorded, resumed, held_out=held_out, require_lease=lease.require
        )
        restore(engine, start)
        if start is not None:
            start.checkpoint.release()
        engine.progress.course.passed = passed or engine.progress.course.passed
        if start is not None and (start.resumed or start.continues):
            _forget_what_has_changed(start, recorded, engine, saver)
        with runtime.raise_on_all_ranks():
            if runtime.is_main_process:
                keep_files(self._resolved, replace=not resumed or config.checkpoint.allow_changes)
        if start is not None:
            logger.info("%s from %s.", "Resuming" if resumed else "Branching", start.checkpoint.folder)
        self._engine, parent = engine, str(start.checkpoint.folder) if start and not resumed else ""
        trackers = Trackers(chosen, resumed.trainer.trackers if resumed and resumed.trainer else {})
        with (
            Reporter(engine, last_step, trackers, parent) as reporter,
            closing(Profiler(config, runtime)) as profiler,
            closing(Pace(runtime)) as pace,
        ):
            if start is not None and start.changed:
                reporter.note("change", f"changed {', '.join(start.changed)}")
            for first, last in passed[-1:]:
                reporter.note("notice", f"went back here, since steps {first} to {last} went wrong")
            loop = Loop(
                engine,
                saver,
                guard,
                reporter,
                profiler,
                pace,
                lease,
                saves_frozen(engine, start),
                self._notify,
                prompts,
            )
            return loop.run(last_step)

    def stop(self) -> None:
        """Save and end `fit` on all ranks after this step. A callback may call this on any rank."""
        self._stop_requested = True

    def evaluate(self) -> dict[str, float]:
        """The loss and the task's metrics on the held-out data, as `eval/...`."""
        if not self._resolved.datasets.eval:
            raise InputError("There is nothing to evaluate on: give data.eval or data.eval_fraction.")
        return evaluate(self._ready()) or {}

    def predict(self, dataset: Any = None) -> list[Any]:
        """Give every rank `Task.predict` of each sample, in order. The default is the first eval set."""
        datasets = self._resolved.datasets
        if dataset is not None:
            check_same_data(given := from_user(Data(eval=dataset)), self.runtime)
            datasets = replace(datasets, eval=given.eval, corpus=None)
        if not datasets.eval:
            raise InputError("There is nothing to predict on: give a dataset, or held-out data.")
        return predict(self._ready(), datasets)

    def generate(
        self, prompts: str | Sequence[str] | None = None, *, seed: int | None = None, **sampling: Any
    ) -> Any:
        """Give every rank the text that the model writes after each prompt: a list, or a string for one.

        The keywords are the keys of `[samples]`, which also gives the defaults, as `train.seed` does.
        """
        section = self.config.samples
        if prompts is None and section is None:
            raise InputError("There is nothing to continue: give prompts, or a [samples] section.")
        settings = validate(
            Sampling, (section.model_dump(include=set(Sampling.model_fields)) if section else {}) | sampling
        )
        if "top_k" in sampling and not settings.temperature:
            raise InputError("top_k would have no effect at a temperature of 0.")
        given = (
            self._prompts() if prompts is None else [prompts] if isinstance(prompts, str) else list(prompts)
        )
        texts = sample(self._ready(), given, settings, self.config.train.seed if seed is None else seed) or []
        return texts[0] if isinstance(prompts, str) else texts

    def load(self, path: str | Path) -> None:
        """Take the weights of a checkpoint, or of a run's newest, for `evaluate` and `predict`."""
        checkpoint = find_checkpoint(path, self.runtime)
        require_same_model(self._resolved, checkpoint)
        require_same_scale(self.config, checkpoint)
        require_same_frozen(self._resolved, self.runtime, checkpoint)
        self._build(Start(checkpoint, resumed=True, optimizer=False))

    def state_dict(self) -> dict[str, Tensor]:
        """The weights under the unsplit model's names, whole and on the host, on every rank."""
        return whole_weights(self._ready().model, self.runtime)

    def _prompts(self) -> list[str]:
        section = self.config.samples
        return [] if section is None else section.prompts or read_prompts(section.file or "")

    def _check_evaluation(self) -> list[str]:
        """Refuse before the first step what an evaluation would, and return the prompts of its samples."""
        train, has_data, prompts = self.config.train, self._resolved.datasets.eval, self._prompts()
        if not has_data and (train.patience or (train.eval_at_start and not prompts)):
            key = "patience" if train.patience else "eval_at_start"
            raise InputError(f"train.{key} needs held-out data: give data.eval or data.eval_fraction.")
        if self.config.samples:
            check_can_sample(self._resolved)
            start_drafts(self._resolved, prompts, self.config.samples)
        return prompts

    def _choose_trackers(self) -> list[Tracker]:
        log, own = self.config.log, self._resolved.code.trackers
        if not self.runtime.is_main_process:
            return []
        if (log.project or log.name) and not (own or {"wandb", "mlflow"} & set(log.trackers)):
            raise InputError(
                "log.project and log.name have no effect without wandb or mlflow in log.trackers."
            )
        return [*named_trackers(self.config), *own]

    def _ready(self) -> Engine:
        """Build the engine if `fit` has not, with the run's newest weights or else the initial ones."""
        if self._engine is None:
            if self.runtime.all_gather_objects(bool(list_checkpoints(home := home_of(self.config))))[0]:
                self.load(str(home))
            else:
                start = branch_start(self.config, self.runtime)
                self._build(start and replace(start, optimizer=False))
        assert self._engine is not None
        return self._engine

    def _build(self, start: Start | None) -> None:
        self._engine = None
        engine = Engine(self._resolved, self.runtime)
        restore(engine, start)
        self._engine = engine

    def _notify(self, event: str, *args: Any) -> bool:
        for callback in self._resolved.code.callbacks:
            getattr(callback, event)(self, *args)
        return self._has_callbacks and self.runtime.on_any_rank(self._stop_requested)

    def close(self) -> None:
        """Release the model, and the runtime if this trainer started it."""
        self._engine = None
        atexit.unregister(self.close)
        if self._owns_runtime:
            self._owns_runtime = False
            self.runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _forget_what_has_changed(start: Start, now: dict[str, Any], engine: Engine, saver: Saver) -> None:
    """A loss is not compared with those of other data or another task."""
    then, progress = start.checkpoint.run, engine.progress
    if then.held_out not in (None, engine.resolved.datasets.held_out):
        logger.warning("The held-out data has changed, so keep_best and patience start afresh.")
        saver.retention.forget_best()
        progress.lowest_loss, progress.stale_evaluations = None, 0
    if start.continues and progress.stale_evaluations >= (engine.config.train.patience or 0):
        progress.stale_evaluations = 0  # Or the branch of a run that patience has ended would take no step.
    if any(
        then.identity.get(key) != value for key, value in now.items() if key.startswith(("data.", "task."))
    ):
        engine.course.forget()
