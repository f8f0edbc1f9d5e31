"""What a replay prints."""

from meshwright.tools.replay.job import Replay
from meshwright.tools.replay.rows import Row
from meshwright.tools.replay.run import Findings
from meshwright.tools.tables import format_table

TEXT_CHARS, WEIGHTS = 100, 5


def print_rows(rows: list[Row]) -> None:
    def cells(row: Row) -> tuple[str, ...]:
        text = repr(row.text[:TEXT_CHARS]) + " ..." * (len(row.text) > TEXT_CHARS) if row.text else ""
        return "" if row.loss is None else f"{row.loss:.4f}", row.origin, text

    first = 0 if any(row.loss is not None for row in rows) else 1
    print(format_table([line[first:] for line in [("loss", "row", "text"), *map(cells, rows)]]))


def print_findings(replay: Replay, found: Findings) -> bool:
    """Return whether this is the first step at which the replay differs from the run."""
    print(f"Step {replay.step}, from {replay.before or 'the start'}, on {found.layout}.\n")
    print_rows(found.rows)
    largest = [(f"{norm:.4g}", name) for name, norm in found.gradients[:WEIGHTS]]
    print(f"\n{format_table([('gradient norm', 'weight'), *largest])}\n")
    mine = [c for c in found.comparisons if c.step == replay.step]
    lines = [
        (c.name, f"{c.logged:.7g}", f"{c.replayed:.7g}", f"{c.tolerance:.2g}", "" if c.agrees else "differs")
        for c in mine
    ]
    print(f"{format_table([('', 'logged', 'replayed', 'tolerance', ''), *lines])}\n")
    first = next((c.step for c in found.comparisons if not c.agrees), None)
    if first is None:
        print("The replay agrees with the run, so the step follows from its data and the weights before it.")
    elif first < replay.step:
        print(
            f"The replay already differs at step {first}, so it cannot judge this step. Replay step {first}."
        )
    else:
        print("The replay differs by more than rounding explains. Suspect the hardware that took this step.")
    if first is not None and found.has_dropout:
        print("The job has dropout, whose masks repeat only in the run's own layout and kind of device.")
    return first == replay.step
