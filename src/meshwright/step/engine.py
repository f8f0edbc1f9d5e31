"""An assembled job on one rank: the model, the task, the data and the optimizers, and one step of them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from meshwright.config import DistributedConfig
from meshwright.config.batches import BatchPlan, plan_batches
from meshwright.config.train import TrainConfig
from meshwright.data.batches.datasets import Datasets
from meshwright.data.batches.loader import Batch, Loader, MicroBatch, map_batch
from meshwright.errors import InputError
from meshwright.job.build import build_model
from meshwright.job.resolve import Resolved
from meshwright.observe.metrics import MetricSet
from meshwright.optim.norm import sum_of_squares
from meshwright.optim.optimizers import Optimizers
from meshwright.parallel.parameters import gradient_of
from meshwright.runtime.session import Runtime
from meshwright.step.course import Course
from meshwright.step.executor import Executor, MakePipeline, real_pipeline
from meshwright.step.passes import Passes
from meshwright.step.progress import Progress, indices_from
from meshwright.step.sources import source_metrics, source_names, sums_by_source
from meshwright.step.task_calls import Outcome, TaskCalls
from meshwright.step.totals import DeviceTotals, Totals
from meshwright.tasks.task import Context, Mode, Task

logger = logging.getLogger(__name__)


class Engine:
    """It trains the job's model a step at a time. Every method is a collective call."""

    def __init__(
        self, resolved: Resolved, runtime: Runtime, make_pipeline: MakePipeline = real_pipeline
    ) -> None:
        self.resolved, self.config, self.runtime = resolved, resolved.config, runtime
        code, train = resolved.code, self.config.train
        self.task: Task = resolved.task
        self.plan = plan_of(train, runtime.layout, None)
        self.model = build_model(resolved, runtime)
        with runtime.raise_on_all_ranks():
            stages = self.model.weights.trainable_by_stage
            self.optimizers = Optimizers(
                stages, self.config, runtime, resolved.total_steps, code.optimizer, code.schedule
            )
        self.executor = Executor(self.model, runtime, make_pipeline, train.recompute)
        self.passes = Passes(resolved, self.executor, runtime, make_pipeline)
        self.metrics = MetricSet(self.task.metrics(), runtime.device)
        self._buffers_before: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.progress = Progress((0,) * len(resolved.datasets.sources))
        self.details: list[tuple[MicroBatch, torch.Tensor, torch.Tensor]] = []
        """Those of the last step's `Outcome`."""
        corpus = resolved.datasets.corpus
        self._sources = source_names([source.name for source in corpus.train] if corpus else [])

    @property
    def course(self) -> Course:
        return Course(self.config.train, self.progress.course)

    def batches(self, last_step: int) -> Iterator[Batch]:
        """The batches of the steps from the next one to `last_step`."""
        datasets, indices = (
            self.resolved.datasets,
            indices_from(replace(self.progress), self.resolved, last_step),
        )
        return self.loader(datasets, datasets.sources).batches(indices)

    def loader(self, datasets: Datasets, sources: Sequence[Any]) -> Loader:
        return Loader(
            datasets,
            sources,
            partial(plan_of, self.config.train, self.runtime.layout),
            self.runtime.mesh.dp.rank,
            self.config.train.seed,
            self.runtime.device,
            partial(self.model.provider.prepare_inputs, runtime=self.runtime),
        )

    def run(self, batch: Batch, step: int, mode: Mode, metrics: MetricSet) -> Outcome:
        """Run the task on a batch. Training leaves the gradients of Σ loss·weight on the parameters."""
        whole = Context(
            step, self.resolved.total_steps, mode, self.runtime, metrics.tree, batch.data, batch.real
        )
        calls = TaskCalls(
            self.task, self.model, batch, whole, metrics, self.config.train.seed, self.resolved.keeps_details
        )
        count = len(batch.micro_batches)
        with torch.set_grad_enabled(mode == "train"):
            calls.before_batch()
            self.passes.run(calls, count)
            if mode == "train":
                call_stage = partial(calls.call_stage, self.model)
                self.executor.train(calls.forward, call_stage, count, partial(self._shapes, batch))
            else:
                self.executor.forward(calls.forward, count)
            calls.after_batch()
        return calls.outcome

    def _shapes(self, batch: Batch) -> tuple[Any, ...]:
        """The key of a pipeline's schedule. Ranks that share FSDP units must build a new one together."""
        shapes: list[Any] = [batch.micro_batches[0].size]
        map_batch(lambda tensor: shapes.append((tensor.shape[1:], tensor.dtype)), batch.data)
        if self.resolved.datasets.corpus is not None:
            return tuple(shapes)
        return tuple(self.runtime.all_gather_objects(tuple(shapes)))  # A collate may pad differently.

    def compute_gradients(self, batch: Batch, flags: Callable[[], Sequence[bool]] = tuple) -> DeviceTotals:
        """Queue forward, backward, and the step's one exchange of numbers, which also carries the `flags`."""
        step, weights, runtime = self.progress.step + 1, self.model.weights, self.runtime
        self._buffers_before = [
            (s.local, s.local.clone()) for s in weights.buffers if s.name not in weights.transient
        ]
        outcome = self.run(batch, step, "train", self.metrics)
        weights.collect_gradients()
        self.details, sources = outcome.details, None
        if len(self._sources) > 1:
            sources = sums_by_source(outcome, batch, [s for s, _ in batch.indices.picks], len(self._sources))
        if self.progress.mixture not in (None, batch.indices.mixture) or any(
            p.step == step for p in self.config.train.phases
        ):
            self.course.forget()
        is_logged = step % self.config.log.every == 0 or step == self.resolved.total_steps
        return DeviceTotals(
            runtime,
            losses=outcome.sums,
            squares=sum_of_squares((gradient_of(s) for s in weights.trainable if s.owner), runtime.device),
            tokens=outcome.tokens,
            rate=self.optimizers.go_to(step),
            flags=flags(),
            counts=self.model.provider.count_step(list(self.model.stages.values()), runtime),
            metrics=self.metrics.reduce(runtime.mesh.world.group) if is_logged else None,
            sources=sources,
            limits=self.course.limits(step, len(batch.indices.picks) < self.config.train.batch_size_at(step)),
        )

    def update(self, totals: DeviceTotals) -> None:
        """Queue the clipped update. The device leaves it out if the gradients are not finite."""
        if not self.model.provider.uses_every_weight:
            self.model.weights.drop_unused_gradients(sorted(self.model.trained))
        if self.optimizers.skip_on_device or totals.on_host.is_applied:
            factor, applies = totals.gradient_factor(self.config.train.max_grad_norm), totals.applies
            if self.config.optimizer.offload:
                self.model.weights.download_gradients()
                factor, applies = factor.cpu(), applies.cpu()
            self.optimizers.step(factor, applies)
            self.model.weights.publish()
        self.model.weights.clear_gradients()

    def finish_step(self, batch: Batch, totals: Totals) -> dict[str, Any]:
        """Move on to the next step, and return this one's line of metrics."""
        progress, provider, applied = self.progress, self.model.provider, totals.is_applied
        progress.step, progress.position = progress.step + 1, batch.indices.position
        progress.tokens, progress.mixture = progress.tokens + totals.tokens, batch.indices.mixture
        for buffer, before in () if totals.is_finite and not totals.is_passed else self._buffers_before:
            buffer.copy_(before)  # A running mean that took in a NaN would keep it for good.

        record: dict[str, Any] = {"step": progress.step, "loss": totals.loss, "grad_norm": totals.grad_norm}
        record |= {"lr": totals.lr, "tokens": progress.tokens}
        if totals.aux_loss is not None:
            record["aux_loss"] = totals.aux_loss
        if not applied:
            self.optimizers.forget_step()
            record["skipped"] = 1
            cause = self.why_skipped(totals)
            logger.warning("Step %d is skipped: %s. It held %s.", progress.step, cause, self._contents(batch))
        if totals.sources is not None:
            record |= source_metrics(totals.sources, self._sources)
        stages = list(self.model.stages.values())
        extra = dict(provider.after_step(stages, self.runtime, applied))
        if totals.counts is not None:
            extra |= provider.use_counts(totals.counts, stages, self.runtime, applied)
        if totals.metrics is not None:
            extra |= self.metrics.compute(totals.metrics)
            self.metrics.reset()
        return merged(record, extra)

    def why_skipped(self, totals: Totals) -> str:
        """Of the step that was just finished."""
        if planned := self.course.planned(self.progress.step):
            return planned
        if totals.is_passed:
            return f"its loss of {totals.loss:.4g} or its gradient norm of {totals.grad_norm:.4g} is a spike"
        return "the batch has nothing to learn from" if totals.is_finite else "the gradient is not finite"

    def _contents(self, batch: Batch) -> str:
        by_source: dict[int, list[int]] = {}
        for source, index in batch.indices.picks:
            by_source.setdefault(source, []).append(index)
        sources = self.resolved.datasets.sources
        return "; ".join(
            f"sequences {indices} of {getattr(sources[source], 'name', 'the dataset')}"
            for source, indices in by_source.items()
        )


def plan_of(train: TrainConfig, layout: DistributedConfig, size: int | None) -> BatchPlan:
    return plan_batches(size or train.global_batch_size, train.micro_batch_size, layout)


def merged(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    for name in sorted(ours.keys() & theirs.keys()):
        raise InputError(f"The metric {name!r} has the name of one that the trainer logs; rename it.")
    return ours | theirs
