"""The page: tables, and charts with plotly.js inside the file, so that it opens without a network."""

from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from meshwright.errors import InputError
from meshwright.runtime.disk import write_atomically
from meshwright.tools.report.charts import COLOURS, MARKS, draw
from meshwright.tools.report.runs import MAX_METRICS, ReportedRun, read_runs


def write_report(folders: Sequence[Path], out: Path) -> None:
    """Write the page atomically, so that a browser never sees half of it."""
    page = render(read_runs(folders))
    try:
        write_atomically(out, page.encode(errors="replace"))
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}; name another file with --out.") from None


def render(runs: Sequence[ReportedRun]) -> str:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    settings = {key: [run.settings.get(key, "(not set)") for run in runs] for key in keys}
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return (
        jinja2.Environment(autoescape=True)
        .from_string(source)
        .render(
            runs=list(zip(runs, COLOURS, map(_summary, runs), strict=False)),
            charts=draw(runs),
            marks={kind: look[1] for kind, look in MARKS.items()},
            settings=settings,
            differences={key: values for key, values in settings.items() if len(set(values)) > 1},
            max_metrics=MAX_METRICS,
            plotly=get_plotlyjs(),
        )
    )


def _summary(run: ReportedRun) -> dict[str, str]:
    def figure(key: str, form: str, pick: Callable[[np.ndarray], Any] = lambda values: values[-1]) -> str:
        return format(pick(run.series[key].values), form) if key in run.series else "–"

    return {
        "Step": figure("step", ",.0f"),
        "Tokens": figure("tokens", ",.0f"),
        "Last loss": figure("loss", ".4g"),
        "Best evaluation": figure("eval/loss", ".4g", np.min),
        "Median tokens/s": figure("tokens_per_s", ",.0f", np.median),
        "Skipped": str(sum(mark.kind == "skipped step" for mark in run.marks)),
        "Layout": run.layout or "–",
    }
