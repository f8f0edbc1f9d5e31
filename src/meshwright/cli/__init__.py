"""Arguments in, exit status out. A command imports torch only once it needs it."""

import sys
from typing import Annotated

import typer

from meshwright import __version__
from meshwright.cli import cache, jobs, plan, runs
from meshwright.errors import InputError, RunError

app = typer.Typer(
    help="Train PyTorch models, with the same run in any layout.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"meshwright {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


app.command()(jobs.init)
app.command()(jobs.prepare)
app.command()(jobs.train)
app.command()(jobs.verify)
app.command()(plan.plan)
app.command()(plan.inspect)
app.command()(runs.status)
app.command()(runs.report)
app.command()(runs.replay)
app.command("eval")(runs.evaluate)
app.command()(runs.generate)
app.command()(runs.export)
app.command()(runs.checkpoints)
app.command()(cache.cache)
app.command()(jobs.submit)


def main(arguments: list[str] | None = None) -> None:
    """Exits 0 when done, 1 on a failure, 2 on bad input, and 75 when a signal stopped a saved run."""
    try:
        app(arguments, prog_name="meshwright")
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
