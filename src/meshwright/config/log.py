"""The `[log]` and `[profile]` sections."""

from typing import Literal, Self

from pydantic import Field, model_validator

from meshwright.config.section import Count, Positive, Section


class LogConfig(Section):
    """What is logged, and where."""

    every: Positive = 1
    """Steps over which a task's metrics accumulate. The loss is logged at every step."""
    trackers: list[Literal["tensorboard", "wandb", "mlflow"]] = []
    """The services that also get each line of `metrics.jsonl`. Each needs the extra of its name."""
    project: str | None = Field(None, min_length=1)
    """The project in Weights & Biases, or the experiment in MLflow. Default: that library's own."""
    name: str | None = Field(None, min_length=1)
    """The run's name in Weights & Biases and MLflow. Default: the name of its folder."""
    hyperparameters: dict[str, bool | int | float | str] = {}
    """Values of your own, recorded with the job's settings."""


class ProfileConfig(Section):
    """Traces for Perfetto."""

    every: Positive | None = None
    """Steps between traced windows. A window also opens after a resume. Leave it out to trace nothing."""
    warmup: Count = 1
    """Steps at the start of a window that are not recorded."""
    active: Positive = 2
    """Steps that are recorded."""
    dir: str | None = Field(None, min_length=1)
    """Where traces go. Default: `traces` in the run's folder."""
    stacks: bool = False
    """Record Python's calls too, in much larger files."""
    memory: bool = False
    """Record allocations and the shapes of operands too."""

    @model_validator(mode="after")
    def _window_fits(self) -> Self:
        if self.every is None and (given := self.model_dump(exclude_defaults=True)):
            raise ValueError(f"{', '.join(given)} would have no effect without profile.every")
        if self.every is not None and self.every < self.warmup + self.active:
            raise ValueError(f"every={self.every} is less than warmup + active = {self.warmup + self.active}")
        return self
