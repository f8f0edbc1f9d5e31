"""An assembled job on one rank: the model, the task, the data and the optimizers, and one step of them."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from meshwright.config.batches import plan_batches
from meshwright.data.loader import Batch, Loader, sequential_draws, training_draws
from meshwright.data.order import Order, Position
from meshwright.errors import InputError
from meshwright.observe.metrics import MetricSet
from meshwright.optim.norm import sum_of_squares
from meshwright.optim.optimizers import Optimizers
from meshwright.parallel.weights import gradient_of
from meshwright.runtime.session import Runtime
from meshwright.train.assemble import build_model
from meshwright.train.language import default_task
from meshwright.train.passes import Passes
from meshwright.train.reference import build_reference
from meshwright.train.resolve import Resolved
from meshwright.train.task import Task

logger = logging.getLogger(__name__)


@dataclass
class Progress:
    """How far a run is. With the weights and the optimizer's state, it is all that a resume needs."""

    position: Position
    step: int = 0
    tokens: int = 0


@dataclass(frozen=True)
class Totals:
    """What all ranks agree on once a step's gradients are summed."""

    loss: float
    aux_loss: float | None
    grad_norm: float
    scale: float
    """Turns the summed gradients into those of the mean loss. 0 if the batch has no weight."""
    tokens: int
    lr: float
    flags: list[bool]
    """Each is set if any rank set it."""

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.grad_norm)


class Job:
    """Every method is a collective call."""

    def __init__(self, resolved: Resolved, runtime: Runtime) -> None:
        self.resolved, self.config, self.runtime = resolved, resolved.config, runtime
        code, train = resolved.code, self.config.train
        self.task: Task = default_task(resolved) if code.task is None else code.task
        self.plan = plan_batches(train.global_batch_size, train.micro_batch_size, runtime.layout)
        self.model = build_model(resolved, runtime)
        with runtime.together():
            stages = self.model.weights.trainable_by_stage
            self.optimizers = Optimizers(
                stages, self.config, runtime, resolved.total_steps, code.optimizer, code.schedule
            )
        reference = self.reference_origin = None
        if type(self.task).reference is not Task.reference:
            copy, self.reference_origin = build_reference(resolved, runtime)
            reference = Passes(resolved, copy, self.task, runtime)
        self.passes = Passes(resolved, self.model, self.task, runtime, reference)
        self.metrics = MetricSet(self.task.metrics(), runtime.device)
        self._buffers_before: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.progress = Progress((0,) * len(resolved.datasets.sources))

    def batches(self, last_step: int) -> Iterator[Batch]:
        """The batches of the steps from the next one to `last_step`."""
        datasets, train = self.resolved.datasets, self.config.train
        shuffle = self.config.data.shuffle and not datasets.is_stream
        order = Order([len(source) for source in datasets.sources], datasets.weights, train.seed, shuffle)
        sizes = (
            min(train.global_batch_size, self.resolved.total_samples - done * train.global_batch_size)
            for done in range(self.progress.step, last_step)
        )
        return self._loader(datasets.sources).batches(training_draws(order, self.progress.position, sizes))

    def _loader(self, sources: Sequence[Any]) -> Loader:
        return Loader(
            self.resolved.datasets,
            sources,
            self.plan,
            self.runtime.mesh.dp.rank,
            self.config.train.seed,
            self.runtime.device,
        )

    def compute_gradients(self, batch: Batch, flags: Callable[[], Sequence[bool]] = tuple) -> Totals:
        """Forward, backward, and the step's one exchange of numbers, which also carries the `flags`."""
        step, weights, runtime = self.progress.step + 1, self.model.weights, self.runtime
        self._buffers_before = [
            (s.local, s.local.clone()) for s in weights.buffers if s.name not in weights.transient
        ]
        outcome = self.passes.run(batch, step, "train", self.metrics)
        weights.collect_gradients()
        squares = sum_of_squares((gradient_of(s) for s in weights.trainable if s.owner), runtime.device)
        rate = self.optimizers.go_to(step)
        is_first = runtime.mesh.dp.rank == runtime.mesh.sequence.rank == 0  # Of its pipeline rank.
        known = [outcome.tokens, is_first and (rate or 0), is_first and rate is not None, *flags()]
        numbers = torch.cat([outcome.sums, squares[None], outcome.sums.new_tensor(known)])
        loss, aux, weight, has_aux, square, tokens, rates, raters, *raised = runtime.all_reduce(
            numbers, "sum"
        ).tolist()
        # Ranks along tp and cp each added the same loss.
        scale = 1 / (weight * runtime.mesh.sequence.size) if weight else 0.0
        return Totals(
            loss=loss / weight if weight else math.nan,
            aux_loss=aux / weight if has_aux and weight else None,
            grad_norm=math.sqrt(square) * scale if weight else 0.0,
            scale=scale,
            tokens=int(tokens),
            lr=rate if rate is not None else rates / max(raters, 1),
            flags=[count > 0 for count in raised],
        )

    def update(self, batch: Batch, totals: Totals) -> dict[str, Any]:
        """Clip and apply the gradients, unless they are not finite, and return the step's line of metrics."""
        progress, limit = self.progress, self.config.train.max_grad_norm
        progress.step, progress.position = progress.step + 1, batch.draw.position
        progress.tokens += totals.tokens
        is_logged = progress.step % self.config.log.every == 0 or progress.step == self.resolved.total_steps
        wait_for_metrics = self.metrics.reduce(self.runtime.mesh.world.group) if is_logged else None

        applied = totals.is_finite and totals.scale != 0
        if applied:
            clip = min(limit / (totals.grad_norm + 1e-6), 1.0) if limit else 1.0
            self.optimizers.step(totals.scale * clip)
            self.model.weights.publish()
        self.model.weights.clear_gradients()
        for buffer, before in () if totals.is_finite else self._buffers_before:
            buffer.copy_(before)  # A running mean that took in a NaN would keep it for good.

        record: dict[str, Any] = {"step": progress.step, "loss": totals.loss, "grad_norm": totals.grad_norm}
        record |= {"lr": totals.lr, "tokens": progress.tokens}
        if totals.aux_loss is not None:
            record["aux_loss"] = totals.aux_loss
        if not applied:
            record["skipped"] = 1
            cause = (
                "the batch has nothing to learn from" if totals.is_finite else "the gradient is not finite"
            )
            logger.warning("Step %d is skipped: %s. It held %s.", progress.step, cause, self._contents(batch))
        extra = self.model.provider.after_step(list(self.model.stages.values()), self.runtime, applied)
        if wait_for_metrics is not None:
            extra |= self.metrics.compute(wait_for_metrics())
            self.metrics.reset()
        return merged(record, extra)

    def _contents(self, batch: Batch) -> str:
        by_source: dict[int, list[int]] = {}
        for source, index in batch.draw.picks:
            by_source.setdefault(source, []).append(index)
        sources = self.resolved.datasets.sources
        return "; ".join(
            f"sequences {indices} of {getattr(sources[source], 'name', 'the dataset')}"
            for source, indices in by_source.items()
        )

    def evaluate(self, interrupts: Callable[[], bool] = lambda: False) -> dict[str, float] | None:
        """The loss and metrics of each held-out set, with every sample counted once.

        None if `interrupts`, which is asked before each batch and must answer alike on all ranks.
        """
        values, all_sets = dict[str, float](), torch.zeros(2, dtype=torch.float64)
        for name, dataset in self.resolved.datasets.eval.items():
            metrics = MetricSet(self.task.metrics(), self.runtime.device)
            sums = torch.zeros(4, dtype=torch.float64, device=self.runtime.device)
            for batch in self._in_order(dataset):
                if interrupts():
                    return None
                sums += self.passes.run(batch, self.progress.step, "evaluate", metrics).sums
            loss_and_weight = self.runtime.all_reduce(sums, "sum").cpu()[[0, 2]]
            all_sets += loss_and_weight
            found = metrics.compute(metrics.reduce(self.runtime.mesh.world.group)())
            found = merged({"loss": (loss_and_weight[0] / loss_and_weight[1]).item()}, found)
            values |= {f"eval/{name}/{key}" if name else f"eval/{key}": value for key, value in found.items()}
        return {"eval/loss": (all_sets[0] / all_sets[1]).item(), **values} if values else {}

    def predict(self, dataset: Any) -> list[Any]:
        """Each sample's output once, in order, on every rank."""
        outputs, metrics = [], MetricSet(self.task.metrics(), self.runtime.device)
        for batch in self._in_order(dataset):
            mine = self.passes.run(batch, self.progress.step, "predict", metrics).predictions
            by_place = dict(entry for entries in self.runtime.all_gather_objects(mine) for entry in entries)
            outputs += [by_place[place] for place in range(len(by_place))]
        return outputs

    def _in_order(self, dataset: Any) -> Iterator[Batch]:
        return self._loader([dataset]).batches(
            sequential_draws(len(dataset), self.config.train.global_batch_size)
        )


def merged(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    for name in sorted(ours.keys() & theirs.keys()):
        raise InputError(f"The metric {name!r} has the name of one that the trainer logs; rename it.")
    return ours | theirs
