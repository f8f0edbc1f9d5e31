"""What is learned: how a batch becomes the model's inputs, and its outputs a loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from meshwright.config.task import RowKind
from meshwright.errors import InputError
from meshwright.runtime.session import Runtime
from meshwright.runtime.transfer import upload

Mode = Literal["train", "evaluate", "predict"]


@dataclass(frozen=True)
class Loss:
    """A step minimises Σ value·weight / Σ weight over the global batch."""

    value: Tensor
    """One number for each row, of which filler rows are dropped; or the mean over the real rows."""
    weight: Tensor | float | None = None
    """What `value` is a mean of, such as tokens. By default each real row counts once."""
    aux: Tensor | None = None
    """A second term with the shape and weight of `value`. It is minimised too, and logged as `aux_loss`."""
    terms: tuple[Tensor, Tensor] | None = None
    """If `value` is one number: value·weight and the weight of each row or each position, with the rows
    first. Only the losses of a mixture's sources and `meshwright replay` use them."""


@dataclass(frozen=True)
class Traits:
    """What a task needs of the data and the model."""

    rows: RowKind = "documents"
    """What the built-in data is read as: `documents`, `pairs` or `labelled` rows."""
    dropout: bool = True
    """False turns the model's dropout off, as a comparison with a frozen model needs."""
    scores: bool = False
    """True replaces a language model's output layer by one that gives a score for each token."""


@dataclass(frozen=True)
class Frozen:
    """A model that is never trained, and is split like the one that is."""

    source: str | None = None
    """A Hub id or a folder. None stands for the trained model as the run began."""
    revision: str | None = None


@dataclass(frozen=True)
class Pass:
    """A forward pass over each batch, in `eval` mode and without gradients, before any loss."""

    keep: Callable[[Any, Any, "Context"], Any]
    """It is called like `Task.loss`, and `context.kept` holds its result under the pass's name."""
    model: Frozen | None = Frozen()
    """None stands for the trained model as it is now."""
    inputs: Callable[[Any, "Context"], Any] | None = None
    """It replaces `Task.inputs` in this pass."""


@dataclass(eq=False)
class Context:
    """What a task sees of the run, for one micro-batch; in the methods that get a whole batch, for all."""

    step: int
    """The step, counted from 1. During an evaluation it is the last step taken."""
    total_steps: int
    mode: Mode
    runtime: Runtime
    metrics: Any
    """The tree that `Task.metrics` returned."""
    host: Any
    """The batch as it is on the host, where reading a value does not make the device wait."""
    _real: Tensor = field(repr=False)
    scratch: dict[str, Any] = field(default_factory=dict)
    """The task's own values. A tensor with one entry a row is cut from the batch's scratch for each
    micro-batch, and what the micro-batches add is joined again for `after_batch`."""
    reference: Any = None
    """What `Task.reference` kept of this micro-batch."""
    kept: dict[str, Any] = field(default_factory=dict, kw_only=True)
    """What each `Pass` kept, on the ranks that hold the last stage."""
    _is_whole: bool = field(default=True, repr=False, kw_only=True)
    saw_real: bool = field(default=False, repr=False)
    """Whether the task has read `real` or `real_rows` for this micro-batch. If it has not, a loss that is one
    number must include any filler rows, and is refused."""

    @property
    def real(self) -> Tensor:
        """For each row, whether it is a sample. The others are filler, which evens out the ranks' work."""
        self.saw_real = True
        return upload(self._real, self.runtime.device)

    @property
    def real_rows(self) -> int:
        """How many rows are samples. In a micro-batch they come first."""
        self.saw_real = True
        return int(self._real.sum())

    def global_mean(self, values: Tensor) -> Tensor:
        """The mean over the global batch's samples of `values`, which have an entry for each of this rank's.

        It has no gradient. It is a collective call that does not wait for the device.
        """
        if not self._is_whole or values.shape[:1] != self._real.shape:
            raise InputError(
                "global_mean takes one entry for each row of the batch, in before_batch, after_passes or "
                "after_batch."
            )
        values = upload(values.detach(), self.runtime.device).double()
        real = self.real.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
        sums = torch.stack([torch.where(real, values, 0).sum(0), real.sum(0)])
        total, count = self.runtime.all_reduce(sums, "sum", "dp")
        return (total / count).float()


class Task:
    """Subclass `Task` and define `loss`. A task never needs to know the layout."""

    traits = Traits()

    def inputs(self, batch: Any, context: Context) -> Any:
        """The model's arguments, as a dict, a tuple or one tensor. By default they are the batch.

        Under a pipeline every stage gets the keyword arguments, and the first the positional ones.
        """
        return batch

    def loss(self, outputs: Any, batch: Any, context: Context) -> Loss | Tensor:
        """The micro-batch's loss. It is called on the ranks that hold the model's last stage."""
        raise InputError(f"{type(self).__name__} must define loss(outputs, batch, context).")

    def predict(self, outputs: Any, batch: Any, context: Context) -> Any:
        """What `Trainer.predict` keeps: a tree of tensors with one row for each of the batch's."""
        return outputs

    def reference(self, outputs: Any, batch: Any, context: Context) -> Any:
        """Define it to get a frozen copy of the model as the run began, split in the same way.

        It is called with that copy's outputs, and `loss` finds what it returns in `context.reference`.
        """
        return outputs

    def forward_passes(self) -> dict[str, Pass]:
        """The passes that run over each batch, in this order. `reference` is a short way to define one."""
        return {} if type(self).reference is Task.reference else {"reference": Pass(self.reference)}

    def after_passes(self, batch: Any, context: Context) -> None:
        """It is called between the passes and the losses, on the ranks that hold the last stage.

        It gets this rank's whole share of the step, and what it puts into `context.scratch` reaches `loss`.
        """

    def metrics(self) -> Any:
        """New `Metric`s in a tree of dicts and lists. Training and each evaluation get their own."""
        return {}

    def before_batch(self, batch: Any, context: Context) -> None:
        """It is called before the micro-batches, with this rank's whole share of the step."""

    def after_batch(self, batch: Any, context: Context) -> None:
        """It is called after the micro-batches, on the ranks that hold the last stage."""

    def tokens(self, batch: Any) -> Tensor | None:
        """Each row's tokens, from the batch on the host. None counts a row as one."""
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        return (mask != 0).flatten(1).sum(1) if isinstance(mask, Tensor) else None

    def state_dict(self) -> dict[str, Any]:
        """Tensors, numbers and text in dicts and lists, to be kept in checkpoints."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """It is called on every rank, with the state of the first rank that computes the loss."""
