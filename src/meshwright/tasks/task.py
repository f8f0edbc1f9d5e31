"""What is learned: how a batch becomes the model's inputs, and its outputs a loss."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from meshwright.errors import InputError
from meshwright.runtime.session import Runtime
from meshwright.runtime.transfer import upload


@dataclass(frozen=True)
class Loss:
    """A step minimises Σ value·weight / Σ weight over the global batch."""

    value: Tensor
    """One number for each row, of which filler rows are dropped; or the mean over the real rows."""
    weight: Tensor | float | None = None
    """What `value` is a mean of, such as tokens. By default each real row counts once."""
    aux: Tensor | None = None
    """Shaped and weighted like `value`, and minimised with it, but logged apart as `aux_loss`."""


@dataclass(eq=False)
class Context:
    """What a task sees of the run, for one micro-batch; in `before_batch` and `after_batch`, for all."""

    step: int
    """Counted from 1. During an evaluation, the last step taken."""
    total_steps: int
    mode: Literal["train", "evaluate", "predict"]
    runtime: Runtime
    metrics: Any
    """The tree that `Task.metrics` returned."""
    host: Any
    """The batch as it is on the host, where reading a value does not make the device wait."""
    _real: Tensor = field(repr=False)
    scratch: dict[str, Any] = field(default_factory=dict)
    """The task's own. Tensors with one entry a row are cut from the batch's scratch for each micro-batch's,
    and what the micro-batches add is joined again for `after_batch`."""
    reference: Any = None
    """What `Task.reference` kept of this micro-batch."""
    saw_real: bool = field(default=False, repr=False)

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


class Task:
    """Subclass it and define `loss`. A task never needs to know the layout."""

    def inputs(self, batch: Any, context: Context) -> Any:
        """A dict of keyword arguments, a tuple of positional ones, or one tensor. By default, the batch.

        Under a pipeline every stage gets the keyword arguments, and the first the positional ones.
        """
        return batch

    def loss(self, outputs: Any, batch: Any, context: Context) -> Loss | Tensor:
        """Runs where the model's last stage does."""
        raise InputError(f"{type(self).__name__} must define loss(outputs, batch, context).")

    def predict(self, outputs: Any, batch: Any, context: Context) -> Any:
        """What `Trainer.predict` keeps: a tree of tensors with one row for each of the batch's."""
        return outputs

    def reference(self, outputs: Any, batch: Any, context: Context) -> Any:
        """Define it to get a frozen copy of the model as the run began, split in the same way.

        It is called with that copy's outputs, and `loss` finds what it returns in `context.reference`.
        """
        return outputs

    def metrics(self) -> Any:
        """New `Metric`s in a tree of dicts and lists. Called for training, and for each evaluation."""
        return {}

    def before_batch(self, batch: Any, context: Context) -> None:
        """Before the micro-batches, with this rank's whole share of the step."""

    def after_batch(self, batch: Any, context: Context) -> None:
        """After the micro-batches, where the last stage runs."""

    def tokens(self, batch: Any) -> Tensor | None:
        """Each row's tokens, from the batch on the host. None counts a row as one."""
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        return (mask != 0).flatten(1).sum(1) if isinstance(mask, Tensor) else None

    def state_dict(self) -> dict[str, Any]:
        """Tensors, numbers and text in dicts and lists, to be kept in checkpoints."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on every rank, with the state of the first rank that computes the loss."""
