"""The calls into the task and the stages for one batch, each with its own seed and its own rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function

from meshwright.data.batches.loader import Batch, MicroBatch, holds_tensors, map_batch, take_rows
from meshwright.job.build import Model
from meshwright.observe.metrics import MetricSet
from meshwright.runtime.seeds import seed_torch
from meshwright.runtime.session import Runtime
from meshwright.runtime.transfer import upload
from meshwright.step.totals import LossSums
from meshwright.step.weighing import terms_of, weigh
from meshwright.tasks.task import Context, Loss, Pass, Task


def reports_loss(runtime: Runtime) -> bool:
    """Whether this rank's losses and metrics enter the totals. Its tp and cp peers compute the same ones."""
    layout, mesh = runtime.layout, runtime.mesh
    return layout.rank_of_stage(layout.stage_count - 1) == mesh.pp.rank and mesh.sequence.rank == 0


@dataclass
class Outcome:
    """What this rank adds to the global batch's totals."""

    sums: Tensor
    """The fields of `LossSums`."""
    tokens: int = 0
    predictions: list[tuple[int, Any]] = field(default_factory=list)
    """Each sample's place in the global batch, and its output."""
    row_tokens: Tensor | None = None
    details: list[tuple[MicroBatch, Tensor, Tensor]] = field(default_factory=list)
    """Each micro-batch's `terms_of`, if they are wanted."""
    failure: Exception | None = None
    """What a task's loss raised in an evaluation. It waits, so that the other ranks are not left waiting."""


class TaskCalls:
    """It lives for one batch. An executor calls `forward`, `forward_pass` and `call_stage`."""

    def __init__(
        self,
        task: Task,
        model: Model,
        batch: Batch,
        whole: Context,
        metrics: MetricSet,
        seed: int,
        keeps_details: bool = False,
    ) -> None:
        """`whole` is the context of this rank's whole share of the batch."""
        self._task, self._model, self._batch, self._keeps_details = task, model, batch, keeps_details
        self._whole, self._metrics, self._seed, self._runtime = whole, metrics, seed, whole.runtime
        self._last_stage, self._reports = whole.runtime.layout.stage_count - 1, reports_loss(whole.runtime)
        self._data = map_batch(lambda tensor: upload(tensor, self._runtime.device), batch.data)
        self._micro_batches: dict[int, tuple[Any, Context]] = {}
        self._inputs: dict[tuple[int, Any], Any] = {}
        """The task's inputs, by the micro-batch and the function that made them."""
        self._prepared: dict[tuple[int, Any, int], Any] = {}
        """The same as each model's provider prepared them."""
        self._given: list[dict[str, Any]] = []
        """The scratch that each micro-batch starts with."""
        self.outcome = Outcome(LossSums.zeros(self._runtime.device))

    def before_batch(self) -> None:
        if self._reports:
            real, tokens = self._batch.real, self._task.tokens(self._batch.data)
            self.outcome.row_tokens = real if tokens is None else tokens * real
            self.outcome.tokens = int(self.outcome.row_tokens.sum())
        self._enter(None, "batch")
        self._task.before_batch(self._data, self._whole)
        self._given = self._dealt(self._whole.scratch)

    def _dealt(self, scratch: dict[str, Any]) -> list[dict[str, Any]]:
        """Each micro-batch's part of the whole batch's values."""
        cut, total = {key: value for key, value in scratch.items() if holds_tensors(value)}, self._batch.size
        return [scratch | take_rows(cut, m.rows, total, strict=False) for m in self._batch.micro_batches]

    def after_passes(self) -> None:
        if self._last_stage not in self._model.stages:
            return
        contexts = [self._micro_batch(index)[1] for index in range(len(self._given))]
        sizes, before = [m.size for m in self._batch.micro_batches], dict(self._whole.scratch)
        self._whole.kept = {name: _join([c.kept[name] for c in contexts], sizes) for name in contexts[0].kept}
        self._enter(None, "passes")
        self._task.after_passes(self._data, self._whole)
        assigned = {k: v for k, v in self._whole.scratch.items() if k not in before or v is not before[k]}
        for context, given, values in zip(contexts, self._given, self._dealt(assigned), strict=True):
            context.scratch |= values
            given |= values

    def after_batch(self) -> None:
        if self._last_stage in self._model.stages:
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
        # A pipeline's stages refer to this object until the next step, and a pass may have kept much.
        for values in (self._micro_batches, self._inputs, self._prepared, self._whole.kept):
            values.clear()

    def _enter(self, index: int | None, place: int | str) -> None:
        """Seed the generators, alike on tp and cp peers, and tell the metrics which rows are real.

        The places' names go into the seed, so a resumed run depends on them.
        """
        real = self._batch.real
        real = real if index is None else real[self._batch.micro_batches[index].rows]
        self._metrics.focus(real if self._reports else None)
        parts = self._whole.mode, self._whole.step, self._batch.indices.first, self._runtime.mesh.dp.rank
        seed_torch(self._runtime.device, self._seed, *parts, -1 if index is None else index, place)

    def _micro_batch(self, index: int) -> tuple[Any, Context]:
        """A micro-batch's rows and its context, which are made on first use."""
        if index not in self._micro_batches:
            rows, total, whole = self._batch.micro_batches[index].rows, self._batch.size, self._whole
            data, host = take_rows(self._data, rows, total), take_rows(whole.host, rows, total)
            context = replace(whole, host=host, _real=self._batch.real[rows], saw_real=False, _is_whole=False)
            context.scratch, context.kept = dict(self._given[index]), {}
            self._micro_batches[index] = data, context
        return self._micro_batches[index]

    def _inputs_of(self, model: Model, index: int, make: Callable[..., Any] | None) -> Any:
        """What the model's stages are called with. `make` is called once for a micro-batch."""
        if (index, make) not in self._inputs:
            self._enter(index, "inputs")
            with torch.set_grad_enabled(self._whole.mode == "train"):
                inputs = (make or self._task.inputs)(*self._micro_batch(index))
                self._inputs[index, make] = map_batch(self._cast, inputs)
        if (key := (index, make, id(model.provider))) not in self._prepared:
            inputs, earlier = self._inputs[index, make], self._batch.micro_batches[index].prepared
            with torch.set_grad_enabled(self._whole.mode == "train"):
                self._prepared[key] = model.provider.prepare_inputs(inputs, self._runtime, earlier)
        return self._prepared[key]

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._runtime.dtype) if tensor.is_floating_point() else tensor

    def call_stage(
        self, model: Model, stage: int, index: int, carried: tuple[Tensor, ...], make: Any = None
    ) -> Any:
        inputs = self._inputs_of(model, index, make)
        keywords = inputs if isinstance(inputs, Mapping) else {}
        positional = () if keywords is inputs else inputs if isinstance(inputs, tuple | list) else (inputs,)
        self._enter(index, stage)
        with record_function("forward"):
            return model.stages[stage](*(carried if stage else positional), **keywords)

    def forward_pass(
        self, name: str, run: Pass, model: Model, stage: int, index: int, carried: tuple[Tensor, ...]
    ) -> Any:
        """Run one stage of a pass's model, and give the last stage's outputs to the task."""
        outputs = self.call_stage(model, stage, index, carried, run.inputs)
        if stage == self._last_stage:
            data, context = self._micro_batch(index)
            self._enter(index, name)
            context.kept[name] = run.keep(outputs, data, context)
            context.reference = context.kept.get("reference")
        return outputs

    def forward(self, stage: int, index: int, carried: tuple[Tensor, ...]) -> Any:
        """Run one stage on one micro-batch. The last stage returns Σ loss·weight."""
        outputs = self.call_stage(self._model, stage, index, carried)
        if stage != self._last_stage:
            return outputs
        data, context = self._micro_batch(index)
        micro_batch = self._batch.micro_batches[index]
        self._enter(index, "loss")
        if context.mode == "predict":
            kept = map_batch(Tensor.cpu, self._task.predict(outputs, data, context))
            for row, place in enumerate(micro_batch.places if self._reports else ()):
                # A row that is only a view would be sent with the whole micro-batch.
                mine = map_batch(torch.clone, take_rows(kept, row, micro_batch.size, strict=False))
                self.outcome.predictions.append((place, mine))
            return None
        if not micro_batch.places:  # A mean over no rows is NaN, and so is its gradient.
            map_batch(lambda t: t.register_hook(torch.zeros_like) if t.requires_grad else None, outputs)
        try:
            return self._add_loss(outputs, data, context, micro_batch)
        except Exception as error:
            if context.mode == "train":
                raise
            self.outcome.failure = self.outcome.failure or error
        return None

    def _add_loss(self, outputs: Any, data: Any, context: Context, micro_batch: MicroBatch) -> Tensor:
        loss = self._task.loss(outputs, data, context)
        loss = loss if isinstance(loss, Loss) else Loss(loss)
        total, aux, weight = weigh(loss, len(micro_batch.places), micro_batch.size, context.saw_real)
        if self._reports:
            has_aux = torch.full_like(weight, loss.aux is not None)
            self.outcome.sums += torch.stack(LossSums(total, aux, weight, has_aux)).detach()
            if self._keeps_details and (terms := terms_of(loss)):
                self.outcome.details.append((micro_batch, *terms))
        return total + aux


def _join(parts: list[Any], sizes: list[int]) -> Any:
    """Micro-batches' values as one tensor if each has an entry a row, and otherwise as a list."""
    if all(
        isinstance(p, Tensor | np.ndarray) and p.shape[:1] == (n,) for p, n in zip(parts, sizes, strict=True)
    ):
        return torch.cat([torch.as_tensor(part).detach() for part in parts])
    return parts
