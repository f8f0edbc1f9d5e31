"""The `[checkpoint]` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from meshwright.config.section import Count, Number, Positive, Section


class CheckpointConfig(Section):
    """When to save, what to keep, and where to start."""

    dir: str | None = Field(None, min_length=1)
    """A URL such as `s3://bucket/run` for the checkpoints and a copy of the history. Default: `run.dir`."""
    every: Count = 100
    """Steps between checkpoints. One also follows the last step; 0 leaves only that one."""
    every_minutes: Annotated[Number, Field(gt=0)] | None = None
    """Also save when this long has passed since the last checkpoint."""
    keep: Positive = 3
    """How many of the newest checkpoints are kept."""
    milestones: tuple[Positive, ...] = ()
    """Steps that are saved and kept for good."""
    keep_every: Positive | None = None
    """Make a milestone of each multiple of this step."""
    keep_best: bool = False
    """Save and keep the step with the lowest evaluation loss."""
    keep_before_decay: bool = True
    """Under the `wsd` schedule, save and keep the last step before the decay."""
    branch_from: str | None = Field(None, min_length=1)
    """A checkpoint, or a run's folder or URL for its newest, whose weights a new run starts from."""
    branch_mode: Literal["restart", "continue"] = "restart"
    """A branch begins at step 0, or continues with its parent's step, tokens and place in the data."""
    branch_optimizer: bool = True
    """Take the optimizer's state from `branch_from` too."""
    allow_changes: bool = False
    """Resume although settings that change the result differ from the checkpoint's."""
    grace_sec: Annotated[Number, Field(gt=0)] = 30
    """How long the scheduler waits between SIGTERM and SIGKILL. The log warns if a save takes longer."""

    @model_validator(mode="after")
    def _branch_is_named(self) -> Self:
        if not self.branch_optimizer and self.branch_from is None:
            raise ValueError("branch_optimizer=false needs branch_from")
        if self.branch_mode == "continue" and self.branch_from is None:
            raise ValueError("branch_mode=continue needs branch_from")
        return self
