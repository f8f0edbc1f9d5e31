"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

MAX_LOCAL_RANKS = 1024
JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="A TOML or YAML job file.")]
RunDir = Annotated[str, typer.Argument(help="A run's folder or URL, or one of its checkpoints.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[section.key=value ...]", help="Changes to the job.")
]
Nproc = Annotated[
    int | None, typer.Option(min=1, max=MAX_LOCAL_RANKS, help="Ranks to start on this machine.")
]


def overridden(overrides: list[str] | None) -> set[str]:
    """The `section.key` of each override."""
    return {text.partition("=")[0].strip() for text in overrides or ()}
