"""The `[slurm]` section."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from meshwright.config.section import Count, Positive, Section

_TIME = re.compile(r"(?:(\d{1,4})-)?(\d{1,7}(?::\d{1,2}){0,2})", re.ASCII)


def _one_line(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("expected one line of printable text")
    return text


Line = Annotated[str, AfterValidator(_one_line)]


def slurm_seconds(text: str) -> int | None:
    """The seconds in one of Slurm's spellings of a duration; None for anything else."""
    if not (match := _TIME.fullmatch(text)):
        return None
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


class SlurmConfig(Section):
    """What `meshwright submit` asks of Slurm."""

    account: Line | None = None
    """The account to charge."""
    partition: Line | None = None
    """The partition, or several with commas between them."""
    qos: Line | None = None
    """The quality of service."""
    nodes: Positive = 1
    """The number of nodes."""
    gpus_per_node: Count = 0
    """GPUs on each node. Each gets a rank."""
    ranks_per_node: Positive | None = None
    """Ranks on each node. Default: one for each GPU, or one without GPUs."""
    cpus_per_node: Positive | None = None
    """Cores that a node's ranks share. Default: 8 for each GPU, or 4 for each rank without GPUs."""
    time: str | None = None
    """The time limit of each allocation: minutes, `"HH:MM:SS"` or `"D-HH:MM:SS"`."""
    margin_sec: Annotated[Positive, Field(le=65535)] = 180
    """How long before the time limit a job saves and stops. Holds for any job under Slurm."""
    max_requeues: Count = 10
    """How often a job that was stopped and saved goes back into the queue."""
    setup: tuple[str, ...] = ()
    """Shell lines that run before training, such as `module load cuda`. They are not quoted."""
    options: tuple[Line, ...] = ()
    """More sbatch options, each as `--name` or `--name=value`. `--mem` replaces the default."""

    @field_validator("time", mode="before")
    @classmethod
    def _read_time(cls, value: Any) -> Any:
        if value is not None and not slurm_seconds(str(value)):
            raise ValueError('expected minutes, "HH:MM:SS" or "D-HH:MM:SS"')
        return value if value is None else str(value)

    @field_validator("options")
    @classmethod
    def _check_options(cls, options: tuple[str, ...]) -> tuple[str, ...]:
        for option in options:
            if not re.fullmatch(r"--[a-z][a-z-]*(=.+)?", option):
                raise ValueError(f"{option!r} must have the form --name or --name=value")
        return options

    @model_validator(mode="after")
    def _leaves_time(self) -> Self:
        if self.time is not None and self.margin_sec >= (slurm_seconds(self.time) or 0):
            raise ValueError(f"margin_sec={self.margin_sec} leaves nothing of time={self.time!r}; lower it")
        return self
