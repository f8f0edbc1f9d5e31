"""The `[train]` section."""

import itertools
import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from meshwright.config.section import Count, NonNegative, Number, Positive, Section

BatchSize = Annotated[Positive, Field(le=2**24)]


class Phase(Section):
    """A change of the batches, which holds until another phase changes the same."""

    step: Positive
    """The first step with the change."""
    global_batch_size: BatchSize | None = None
    """Sequences a step."""
    weights: list[Annotated[NonNegative, Field(le=1e18)]] | None = None
    """A weight for each source of `data.train`. 0 leaves one out."""

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if self.global_batch_size is None and self.weights is None:
            raise ValueError("give global_batch_size or weights")
        if self.weights is not None and not any(self.weights):
            raise ValueError("at least one weight must be above 0")
        return self


class TrainConfig(Section):
    """The length and the batches of the run."""

    seed: Count = 0
    """Decides the initial weights, the data order and dropout."""
    steps: Positive | None = None
    """Length in steps. Give one of `steps`, `epochs` and `tokens`; the default is one epoch."""
    epochs: Annotated[Number, Field(gt=0)] | None = None
    """Length in passes over the data. The last step takes the sequences that are left."""
    tokens: Positive | None = None
    """Length in tokens, rounded up to whole steps at the data's mean tokens a sequence."""
    global_batch_size: BatchSize = 32
    """Sequences a step, whatever the layout. For `dpo`, `kto` and `reward`: rows, of which a pair is one."""
    micro_batch_size: Positive = 4
    """The most of those that a rank runs at once."""
    max_grad_norm: NonNegative = 1.0
    """Gradients are scaled down to this norm. 0 turns clipping off."""
    recompute: Literal["none", "selective", "full"] = "none"
    """What backward computes again instead of keeping: `selective` keeps products and collectives."""
    compile: bool | Literal["auto"] = "auto"
    """Compile each block and the loss. `auto`: on accelerators only. On CPU it needs a C++ compiler."""
    float8: Literal["tensorwise", "rowwise"] | None = None
    """Run the blocks' projections in float8, with one scale a tensor or a row. Needs torchao."""
    eval_every: Count = 100
    """Steps between evaluations. One also follows the last step; 0 leaves only that one."""
    eval_at_start: bool = False
    """Also evaluate before the first step, and log that as step 0."""
    patience: Positive | None = None
    """Finish after this many evaluations in a row that do not lower `eval/loss`."""
    stop_at: Positive | None = None
    """Save and exit 0 after this step. The schedule still spans the whole run."""
    phases: list[Phase] = Field([], max_length=1000)
    """Changes of the mixture's weights or the batch size, in the order of their steps."""
    skip_steps: list[Positive] = []
    """Steps that take their batch and change no weight."""
    skip_spikes: Annotated[Number, Field(ge=1)] | None = None
    """Skip a step whose loss or gradient norm is this many deviations above the recent steps', such as 6."""
    rollback: Count = 0
    """How many times the run may go back and pass over steps whose loss stays high or is not finite."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        given = [name for name in ("steps", "epochs", "tokens") if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each set the run's length; give one")
        if self.patience and not self.eval_every:
            raise ValueError("patience would have no effect with eval_every=0")
        if any(one.step >= later.step for one, later in itertools.pairwise(self.phases)):
            raise ValueError("the steps of phases must rise")
        return self

    def weights_at(self, step: int) -> list[float] | None:
        """The sources' shares, if a phase has set them."""
        given = next((p.weights for p in reversed(self.phases) if p.weights and p.step <= step), None)
        return given and [weight / sum(given) for weight in given]

    def batch_sizes(self) -> list[tuple[int, int]]:
        """Each batch size, after the number of steps that come before it."""
        changes = [(p.step - 1, p.global_batch_size) for p in self.phases if p.global_batch_size]
        return [(0, self.global_batch_size), *changes]

    def batch_size_at(self, step: int) -> int:
        return next(size for before, size in reversed(self.batch_sizes()) if before < step)

    def samples_in(self, steps: int) -> int:
        """The samples of the first `steps` full batches."""
        sizes = [(before, size) for before, size in self.batch_sizes() if before < steps]
        return sum(
            (end - start) * size for (start, size), (end, _) in itertools.pairwise([*sizes, (steps, 0)])
        )

    def steps_for(self, samples: float) -> int:
        """The fewest steps that take so many samples."""
        before, size = next(
            entry for entry in reversed(self.batch_sizes()) if self.samples_in(entry[0]) < samples
        )
        return before + max(math.ceil((samples - self.samples_in(before)) / size - 1e-9), 1)
