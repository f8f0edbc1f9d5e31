"""The commands that say how a job or a model can be run."""

import json
import shlex
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from meshwright.cli.options import JobFile, Overrides, overridden
from meshwright.errors import InputError

if TYPE_CHECKING:
    from meshwright.config import Config
    from meshwright.config.hardware import Hardware


def plan(
    job: JobFile,
    gpus: Annotated[int, typer.Option(min=1, max=1 << 16, help="Devices in all.")],
    hardware: Annotated[
        str, typer.Option(help="a100, h100, h200, b200, rtx4090, l40s, local, or a TOML file.")
    ],
    overrides: Overrides = None,
    gpus_per_node: Annotated[
        int | None, typer.Option(min=1, help="Devices on fast links. Presets: 8.")
    ] = None,
    top: Annotated[
        int | None, typer.Option(min=1, help="Rows to print. Default: 10, or all as JSON.")
    ] = None,
    trace: Annotated[
        bool, typer.Option("--trace", help="Check the memory of the job's own layout on fake tensors.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list, best first.")] = False,
) -> None:
    """Rank the layouts that fit by speed; overrides are held fixed. Exits 1 if nothing fits."""
    from meshwright.config import load_config
    from meshwright.config.hardware import read_hardware

    if trace and top:
        raise InputError("--trace checks one layout, so --top would have no effect; leave it out.")
    from meshwright.tools.outline import without_adapter

    config = without_adapter(load_config(job, overrides or ()))
    if hardware == "local":
        from meshwright.tools.plan.local import measure_hardware

        machine = measure_hardware(config, gpus)
    else:
        machine = read_hardware(hardware)
    machine = machine.model_copy(update={"gpus_per_node": gpus_per_node or machine.gpus_per_node})
    if trace:
        fits = _trace(config, gpus, machine, as_json)
    else:
        fits = _rank(config, gpus, machine, overrides or [], top, as_json)
    raise typer.Exit(0 if fits else 1)


def _rank(
    config: "Config", gpus: int, hardware: "Hardware", given: list[str], top: int | None, as_json: bool
) -> bool:
    from meshwright.models.spec.architecture import Unsupported
    from meshwright.tools.plan import search, show
    from meshwright.tools.plan.workload import read_workload

    try:
        work = read_workload(config, hardware)
    except Unsupported as reason:
        raise InputError(
            f"Layouts cannot be ranked, since {reason}. Check one layout with --trace."
        ) from None
    held = overridden(given)
    rows = search.rank_choices(work, gpus, held)
    if as_json:
        print(json.dumps([show.record_of(work, row, held) for row in rows[:top]], indent=1))
    elif rows:
        print(f"The fastest that fit on {show.describe(hardware, gpus)}:\n")
        print(show.table_of(work, rows[: top or 10], held))
        best = show.record_of(work, rows[0], held)["overrides"]
        others = [text for text in given if not overridden([text]) & overridden(best)]
        print(f"\nFor the first, train with:\n  {shlex.join(others + best)}")
        for note in dict.fromkeys(
            n for row in rows[: top or 10] for n in work.model.notes(row.choice.layout)
        ):
            print(f"\n{note}")
    if not rows:
        print(show.explain_misfit(work, gpus, held), file=sys.stderr if as_json else sys.stdout)
    return bool(rows)


def _trace(config: "Config", gpus: int, hardware: "Hardware", as_json: bool) -> bool:
    from meshwright.tools.plan import search, show

    choice = search.choice_of(config, gpus)
    from meshwright.tools.plan.trace import trace_fullest

    rank, traced, row = trace_fullest(config, gpus, hardware)
    fits = traced.total <= search.usable_memory(hardware)
    if as_json:
        record = {"tokens_per_s": None, **row, **show.settings_of(choice), **show.memory_of(traced)}
        print(json.dumps([record | {"rank": rank, "fits": fits}], indent=1))
        return fits
    batches = choice.batches
    print(f"Rank {rank} of {gpus}: {choice.layout.describe()}; {batches.count} × {batches.rows} sequences.")
    print(show.describe_trace(traced, row.get("estimated_memory_bytes")))
    print(f"It {'fits' if fits else 'does not fit'} on {show.describe(hardware, gpus)}.")
    return fits


def inspect(
    model: Annotated[str, typer.Argument(help="A Hub id, a folder, or a model type such as gemma3_text.")],
    seq_len: Annotated[
        int, typer.Option(min=1, max=1 << 24, help="Some models change with the length.")
    ] = 4096,
) -> None:
    """Show the dimensions and degrees that a model can take, and whether it packs. No weights are read."""
    from meshwright.tools.inspect import inspect_model

    print(inspect_model(model, seq_len))
