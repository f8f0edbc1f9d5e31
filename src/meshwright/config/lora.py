"""The `[lora]` section."""

from typing import Annotated, Literal

from pydantic import Field

from meshwright.config.section import Number, Positive, Section

Pattern = Annotated[str, Field(min_length=1)]


class LoraConfig(Section):
    """Low-rank adapters on a frozen model. Without this section every weight is trained."""

    rank: Annotated[Positive, Field(le=4096)] = 8
    """The inner size of each adapter."""
    alpha: Annotated[Number, Field(gt=0)] = 16
    """An adapter's output is scaled by `alpha / rank`."""
    targets: Literal["all-linear"] | Annotated[list[Pattern], Field(min_length=1)] = "all-linear"
    """Name patterns of the linear layers that get adapters. `all-linear` leaves out the output layer."""
    also_train: list[Pattern] = Field(default_factory=list)
    """Name patterns of weights that are trained in full."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank
