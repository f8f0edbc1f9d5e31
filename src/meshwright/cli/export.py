"""`meshwright export`."""

from pathlib import Path
from typing import Annotated

import typer


def export(
    run_dir: Annotated[Path, typer.Argument(help="A run's folder, or one of its checkpoints.")],
    out_dir: Annotated[Path, typer.Argument(help="A new folder, or an earlier export of this run.")],
    dtype: Annotated[
        str | None,
        typer.Option(
            help="float32, bfloat16 or float16. Default: the source's; float32 for adapters and new models."
        ),
    ] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Add LoRA adapters to the weights.")] = False,
) -> None:
    """Write a folder that Transformers loads, or PEFT if the run trained adapters."""
    from meshwright.export.run import export_run

    export_run(run_dir, out_dir, dtype=dtype, merge=merge)
