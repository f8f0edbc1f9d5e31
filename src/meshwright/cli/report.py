"""`report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    run_dirs: Annotated[list[Path], typer.Argument(metavar="RUN_DIR...", help="Runs, finished or live.")],
    out: Annotated[Path | None, typer.Option(help="Default: report.html in the first run's folder.")] = None,
) -> None:
    """Write one self-contained HTML page of charts. Several runs overlay."""
    from meshwright.tools.report.page import write_report

    out = out or run_dirs[0] / "report.html"
    write_report(run_dirs, out)
    print(f"Wrote {out}.")
