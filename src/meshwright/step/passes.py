"""Running the task and the stages over one batch, the same way with and without a pipeline."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function

from meshwright.data.batches.loader import Batch, holds_tensors, map_batch, take_rows
from meshwright.errors import InputError
from meshwright.job.build import Model
from meshwright.job.resolve import Resolved
from meshwright.observe.metrics import MetricSet
from meshwright.parallel.fsdp import prepare_backward, reshard
from meshwright.parallel.pipeline import Pipeline
from meshwright.runtime.seeds import seed_torch
from meshwright.runtime.session import Runtime
from meshwright.runtime.transfer import upload
from meshwright.step.weighing import weigh
from meshwright.tasks.task import Context, Loss, Task

Mode = Literal["train", "evaluate", "predict"]


@dataclass
class Outcome:
    """What this rank adds to the global batch's totals. Ranks that repeat another's work add nothing."""

    sums: Tensor
    """Σ loss·weight, Σ aux·weight, Σ weight, and the micro-batches with an aux loss; float64."""
    tokens: int = 0
    predictions: list[tuple[int, Any]] = field(default_factory=list)
    """Each sample's place in the global batch, and its output."""


class Passes:
    def __init__(
        self,
        resolved: Resolved,
        model: Model,
        task: Task,
        runtime: Runtime,
        reference: "Passes | None" = None,
    ) -> None:
        self._reference = reference
        self.resolved, self.model, self.task, self.runtime = resolved, model, task, runtime
        self.last_stage = runtime.layout.stage_count - 1
        self.counts = self.last_stage in model.stages and runtime.mesh.sequence.rank == 0
        """Whether this rank's losses and metrics enter the totals. Its tp and cp peers compute the same."""
        self._pipeline = None
        if runtime.layout.pp > 1:
            # A backward in two parts would recompute, or run a compiled graph, once for each part.
            splits = resolved.config.train.recompute == "none" and not model.compiled
            self._pipeline = Pipeline(model.stages, runtime, splits)

    def run(self, batch: Batch, step: int, mode: Mode, metrics: MetricSet) -> Outcome:
        """In `train` mode, also backward: gradients of Σ loss·weight are left on the parameters."""
        work, count = _Work(self, batch, step, mode, metrics), len(batch.micro_batches)
        with self._mode(training=mode == "train"):
            work.begin()
            if self._reference is not None:
                self._reference._refer(work, count)
            if self._pipeline is not None and mode == "train":
                with _input_errors_unwrapped():
                    self._pipeline.train(work.forward, self._probe(work), count, self._shapes(batch))
            elif self._pipeline is not None:
                self._pipeline.forward(work.forward, count)
            else:
                for index in range(count):
                    if mode == "train":
                        prepare_backward(self.model.stages[0], self.runtime, is_last=index == count - 1)
                        loss = work.forward(0, index, ())
                        with record_function("backward"):
                            loss.backward()
                    else:
                        work.forward(0, index, ())
            work.end()
        for stage in self.model.stages.values():
            if self._pipeline is not None or mode != "train":
                reshard(stage)
        return work.outcome

    def _shapes(self, batch: Batch) -> tuple[Any, ...]:
        """What a pipeline keeps a schedule for. Ranks that share FSDP units must build theirs together."""
        shapes: list[Any] = []
        map_batch(lambda tensor: shapes.append((tensor.shape[1:], tensor.dtype)), batch.data)
        if self.resolved.datasets.corpus is not None:
            return tuple(shapes)
        return tuple(self.runtime.all_gather_objects(tuple(shapes)))  # A collate may pad differently.

    def _refer(self, work: "_Work", count: int) -> None:
        """Run these stages, which are the frozen ones, over another model's micro-batches."""
        run = functools.partial(work.refer, self.model)
        with self._mode(training=False), record_function("reference"):
            if self._pipeline is not None:
                self._pipeline.forward(run, count)
            else:
                for index in range(count):
                    run(0, index, ())
        for stage in self.model.stages.values():
            reshard(stage)

    def _probe(self, work: "_Work") -> Callable[..., Any]:
        def probe(stage: int, index: int, carried: tuple[Tensor, ...]) -> Any:
            with self._mode(training=False):  # No statistic of a router or a norm may see this pass.
                return None if stage == self.last_stage else work.call(self.model, stage, index, carried)

        return probe

    @contextmanager
    def _mode(self, training: bool) -> Iterator[None]:
        """Outside training, every module is put in `eval` mode for a while; its own mode comes back."""
        modules = [] if training else [m for stage in self.model.stages.values() for m in stage.modules()]
        modes = [module.training for module in modules]
        for module in modules:
            module.training = False
        try:
            with torch.set_grad_enabled(training):
                yield
        finally:
            for module, was_training in zip(modules, modes, strict=True):
                module.training = was_training


class _Work:
    """The state of one batch on its way through."""

    def __init__(self, passes: Passes, batch: Batch, step: int, mode: Mode, metrics: MetricSet) -> None:
        self._passes, self._batch, self._metrics = passes, batch, metrics
        self._task, self._runtime = passes.task, passes.runtime
        self._data = map_batch(lambda tensor: upload(tensor, self._runtime.device), batch.data)
        self._whole = Context(
            step, passes.resolved.total_steps, mode, self._runtime, metrics.tree, batch.data, batch.real
        )
        self._micro_batches: dict[int, tuple[Any, Context, Any]] = {}
        self._given: list[dict[str, Any]] = []
        """The scratch that each micro-batch starts with."""
        self.outcome = Outcome(torch.zeros(4, dtype=torch.float64, device=self._runtime.device))

    def begin(self) -> None:
        if self._passes.counts:
            real, tokens = self._batch.real, self._task.tokens(self._batch.data)
            self.outcome.tokens = int(real.sum() if tokens is None else tokens[real].sum())
        self._enter(None, "batch")
        self._task.before_batch(self._data, self._whole)
        scratch, total = self._whole.scratch, self._batch.size
        cut = {key: value for key, value in scratch.items() if holds_tensors(value)}
        self._given = [
            scratch | take_rows(cut, m.rows, total, strict=False) for m in self._batch.micro_batches
        ]

    def end(self) -> None:
        if self._passes.last_stage in self._passes.model.stages:
            scratches = [self._micro_batches[index][1].scratch for index in sorted(self._micro_batches)]
            sizes = [micro_batch.size for micro_batch in self._batch.micro_batches]
            assigned = {
                key
                for scratch, given in zip(scratches, self._given, strict=True)
                for key, value in scratch.items()
                if key not in given or value is not given[key]
            }
            for key in assigned:
                self._whole.scratch[key] = _join([scratch.get(key) for scratch in scratches], sizes)
            self._enter(None, "after")
            self._task.after_batch(self._data, self._whole)

    def _enter(self, index: int | None, place: int | str) -> None:
        """Seed what follows, and point the metrics at its rows. tp and cp peers must draw alike."""
        real = self._batch.real
        real = real if index is None else real[self._batch.micro_batches[index].rows]
        self._metrics.focus(real if self._passes.counts else None)
        seed = self._passes.resolved.config.train.seed
        parts = self._whole.mode, self._whole.step, self._batch.indices.first, self._runtime.mesh.dp.rank
        seed_torch(self._runtime.device, seed, *parts, -1 if index is None else index, place)

    def _prepared(self, index: int) -> tuple[Any, Context, Any]:
        if index not in self._micro_batches:
            rows, total, whole = self._batch.micro_batches[index].rows, self._batch.size, self._whole
            data, host = take_rows(self._data, rows, total), take_rows(whole.host, rows, total)
            scratch = dict(self._given[index])
            context = replace(whole, host=host, _real=self._batch.real[rows], scratch=scratch, saw_real=False)
            self._enter(index, "inputs")
            with torch.set_grad_enabled(whole.mode == "train"):
                inputs = map_batch(self._cast, self._task.inputs(data, context))
                earlier = self._batch.micro_batches[index].prepared
                inputs = self._passes.model.provider.prepare_inputs(inputs, self._runtime, earlier)
            self._micro_batches[index] = data, context, inputs
        return self._micro_batches[index]

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._runtime.dtype) if tensor.is_floating_point() else tensor

    def call(self, model: Model, stage: int, index: int, carried: tuple[Tensor, ...]) -> Any:
        inputs = self._prepared(index)[2]
        keywords = inputs if isinstance(inputs, Mapping) else {}
        positional = () if keywords is inputs else inputs if isinstance(inputs, tuple | list) else (inputs,)
        self._enter(index, stage)
        with record_function("forward"):
            return model.stages[stage](*(carried if stage else positional), **keywords)

    def refer(self, model: Model, stage: int, index: int, carried: tuple[Tensor, ...]) -> Any:
        outputs = self.call(model, stage, index, carried)
        if stage == self._passes.last_stage:
            data, context, _ = self._prepared(index)
            self._enter(index, "reference")
            context.reference = self._task.reference(outputs, data, context)
        return outputs

    def forward(self, stage: int, index: int, carried: tuple[Tensor, ...]) -> Any:
        """One stage on one micro-batch. The last stage returns Σ loss·weight."""
        outputs = self.call(self._passes.model, stage, index, carried)
        if stage != self._passes.last_stage:
            return outputs
        data, context, _ = self._prepared(index)
        micro_batch = self._batch.micro_batches[index]
        self._enter(index, "loss")
        if context.mode == "predict":
            kept = map_batch(Tensor.cpu, self._task.predict(outputs, data, context))
            for row, place in enumerate(micro_batch.places if self._passes.counts else ()):
                # A row that is only a view would be sent with the whole micro-batch.
                mine = map_batch(torch.clone, take_rows(kept, row, micro_batch.size, strict=False))
                self.outcome.predictions.append((place, mine))
            return None
        if not micro_batch.places:  # A mean over no rows is NaN, and so is its gradient.
            map_batch(lambda t: t.register_hook(torch.zeros_like) if t.requires_grad else None, outputs)
        loss = self._task.loss(outputs, data, context)
        loss = loss if isinstance(loss, Loss) else Loss(loss)
        total, aux, weight = weigh(loss, len(micro_batch.places), micro_batch.size, context.saw_real)
        if self._passes.counts:
            has_aux = torch.full_like(weight, loss.aux is not None)
            self.outcome.sums += torch.stack([total, aux, weight, has_aux]).detach()
        return total + aux


@contextmanager
def _input_errors_unwrapped() -> Iterator[None]:
    """torch's stages turn whatever a forward raises into a `RuntimeError`."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__cause__, InputError):
            raise error.__cause__ from None
        raise


def _join(parts: list[Any], sizes: list[int]) -> Any:
    """Micro-batches' values as one tensor if each has an entry a row, and otherwise as a list."""
    if all(
        isinstance(p, Tensor | np.ndarray) and p.shape[:1] == (n,) for p, n in zip(parts, sizes, strict=True)
    ):
        return torch.cat([torch.as_tensor(part).detach() for part in parts])
    return parts
