"""`meshwright checkpoints`."""

from typing import Annotated

import typer

from meshwright.cli.options import RunDir


def checkpoints(
    run_dir: RunDir,
    verify: Annotated[bool, typer.Option("--verify", help="Read every file and check its checksum.")] = False,
) -> None:
    """List a run's checkpoints. Exits 1 if one is damaged."""
    from meshwright.tools.listing import print_checkpoints

    raise typer.Exit(0 if print_checkpoints(run_dir, verify) else 1)
