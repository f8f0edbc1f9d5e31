"""An assembled job on one rank: the model, the task, the data and the optimizers, and one step of them."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from meshwright.config.batches import plan_batches
from meshwright.data.batches.datasets import Datasets
from meshwright.data.batches.loader import Batch, Loader, map_batch, training_indices
from meshwright.data.batches.order import DataOrder, Position
from meshwright.errors import InputError
from meshwright.job.build import build_model
from meshwright.job.resolve import Resolved
from meshwright.observe.metrics import MetricSet
from meshwright.optim.norm import sum_of_squares
from meshwright.optim.optimizers import Optimizers
from meshwright.parallel.parameters import gradient_of
from meshwright.runtime.session import Runtime
from meshwright.step.executor import Executor, MakePipeline, real_pipeline
from meshwright.step.passes import Passes
from meshwright.step.task_calls import Outcome, TaskCalls
from meshwright.step.totals import DeviceTotals, Totals
from meshwright.tasks.task import Context, Mode, Task

logger = logging.getLogger(__name__)


@dataclass
class Progress:
    """How far a run is. With the weights and the optimizer's state, it is all that a resume needs."""

    position: Position
    step: int = 0
    tokens: int = 0
    lowest_loss: float | None = None
    stale_evaluations: int = 0
    """How many evaluations in a row have not gone below the lowest held-out loss."""

    def note_evaluation(self, loss: float) -> None:
        is_lower = math.isfinite(loss) and (self.lowest_loss is None or loss < self.lowest_loss)
        self.lowest_loss = loss if is_lower else self.lowest_loss
        self.stale_evaluations = 0 if is_lower else self.stale_evaluations + 1


class Engine:
    """It trains the job's model a step at a time. Every method is a collective call."""

    def __init__(
        self, resolved: Resolved, runtime: Runtime, make_pipeline: MakePipeline = real_pipeline
    ) -> None:
        self.resolved, self.config, self.runtime = resolved, resolved.config, runtime
        code, train = resolved.code, self.config.train
        self.task: Task = resolved.task
        self.plan = plan_batches(train.global_batch_size, train.micro_batch_size, runtime.layout)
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

    def batches(self, last_step: int) -> Iterator[Batch]:
        """The batches of the steps from the next one to `last_step`."""
        datasets, train = self.resolved.datasets, self.config.train
        shuffle = self.config.data.shuffle and not datasets.has_iterable
        order = DataOrder([len(source) for source in datasets.sources], datasets.weights, train.seed, shuffle)
        sizes = (
            min(train.global_batch_size, self.resolved.total_samples - done * train.global_batch_size)
            for done in range(self.progress.step, last_step)
        )
        indices = training_indices(order, self.progress.position, sizes)
        return self.loader(datasets, datasets.sources).batches(indices)

    def loader(self, datasets: Datasets, sources: Sequence[Any]) -> Loader:
        return Loader(
            datasets,
            sources,
            self.plan,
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
        calls = TaskCalls(self.task, self.model, batch, whole, metrics, self.config.train.seed)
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
        shapes: list[Any] = []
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
        progress.tokens += totals.tokens
        for buffer, before in () if totals.is_finite else self._buffers_before:
            buffer.copy_(before)  # A running mean that took in a NaN would keep it for good.

        record: dict[str, Any] = {"step": progress.step, "loss": totals.loss, "grad_norm": totals.grad_norm}
        record |= {"lr": totals.lr, "tokens": progress.tokens}
        if totals.aux_loss is not None:
            record["aux_loss"] = totals.aux_loss
        if not applied:
            self.optimizers.forget_step()
            record["skipped"] = 1
            cause = (
                "the batch has nothing to learn from" if totals.is_finite else "the gradient is not finite"
            )
            logger.warning("Step %d is skipped: %s. It held %s.", progress.step, cause, self._contents(batch))
        stages = list(self.model.stages.values())
        extra = dict(provider.after_step(stages, self.runtime, applied))
        if totals.counts is not None:
            extra |= provider.use_counts(totals.counts, stages, self.runtime, applied)
        if totals.metrics is not None:
            extra |= self.metrics.compute(totals.metrics)
            self.metrics.reset()
        return merged(record, extra)

    def _contents(self, batch: Batch) -> str:
        by_source: dict[int, list[int]] = {}
        for source, index in batch.indices.picks:
            by_source.setdefault(source, []).append(index)
        sources = self.resolved.datasets.sources
        return "; ".join(
            f"sequences {indices} of {getattr(sources[source], 'name', 'the dataset')}"
            for source, indices in by_source.items()
        )


def merged(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    for name in sorted(ours.keys() & theirs.keys()):
        raise InputError(f"The metric {name!r} has the name of one that the trainer logs; rename it.")
    return ours | theirs
