"""The `[lora]` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from meshwright.config.patterns import matches
from meshwright.config.section import Count, Number, Positive, Section

Pattern = Annotated[str, Field(min_length=1)]
ALL_LINEAR = "all-linear"


class LoraConfig(Section):
    """Low-rank adapters on a frozen model. Without this section every weight is trained."""

    rank: Annotated[Positive, Field(le=4096)] = 8
    """The inner size of each adapter."""
    alpha: Annotated[Number, Field(gt=0)] = 16
    """An adapter's output is scaled by `alpha / rank`."""
    rslora: bool = False
    """Rank-stabilised scaling: by `alpha / √rank`."""
    dropout: Annotated[Number, Field(ge=0, lt=1)] = 0
    """The dropout on the input of a linear layer's adapter."""
    targets: Literal["all-linear"] | Annotated[list[Pattern], Field(min_length=1)] = "all-linear"
    """Name patterns of layers that get adapters. `all-linear` leaves out the output layer and `experts`."""
    also_train: list[Pattern] = Field(default_factory=list)
    """Name patterns of weights that are trained in full."""
    train_tokens: list[Count] = Field(default_factory=list)
    """Ids whose rows of the embedding and the output layer are trained. Those of new tokens always are."""
    init_from: str | None = Field(None, min_length=1)
    """A PEFT folder or Hub id to continue. It gives the rank, the scale, the targets and a default source."""
    revision: str | None = None
    """A branch, tag or commit of `init_from` on the Hub. The run keeps to the commit."""

    @model_validator(mode="after")
    def _revision_is_used(self) -> Self:
        if self.revision is not None and self.init_from is None:
            raise ValueError("revision needs init_from")
        return self

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank**0.5 if self.rslora else self.rank)

    @property
    def patterns(self) -> list[str]:
        return [ALL_LINEAR] if self.targets == ALL_LINEAR else list(self.targets)

    def adapts_layer(self, name: str, is_output: bool = False) -> bool:
        return any(not is_output if p == ALL_LINEAR else matches(name, p) for p in self.patterns)

    def adapts_stack(self, name: str) -> bool:
        """Only a pattern that says `experts` selects a stack of them, so `down_proj` means dense layers."""
        return any("experts" in p.split(".") and matches(name, p) for p in self.patterns)
