"""Runs as plotly figures. A run has one colour throughout."""

import html
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from meshwright.tools.report.runs import ReportedRun, thin, thin_marks

COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#000000",
    "#7f3c8d",
    "#8c6d31",
    "#7f7f7f",
)
# For each kind of mark: its symbol in plotly, its character, and its height in a chart for the first run.
MARKS = {
    "checkpoint": ("triangle-up", "▲", 0.02),
    "resume": ("triangle-right", "▶", 0.97),
    "layout change": ("diamond", "◆", 0.97),
    "skipped step": ("x", "✖", 0.97),
    "rollback": ("triangle-left", "◀", 0.9),
}
_DASHES = ("solid", "dot", "dash", "dashdot", "longdash")
_NOT_DRAWN = ("step", "tokens", "skipped")


class Chart(NamedTuple):
    title: str
    figure: dict[str, Any]


def draw(runs: Sequence[ReportedRun]) -> list[Chart]:
    """Draw the trainer's metrics, with the task's after the losses. What no run has is left out."""
    keys = list(dict.fromkeys(key for run in runs for key in run.series))
    phases = [key for key in keys if key.startswith("time/") and key != "time/step"]
    log_scale = {"type": "log", "nticks": 4, "tickformat": "~g"}  # Or the tick at 0.2 would read "2".
    from_zero = {"rangemode": "tozero"}
    usual: list[tuple[str, list[str], dict[str, Any]]] = [
        ("Loss", ["loss"], {}),
        ("Evaluation loss", [key for key in keys if key.startswith("eval/") and key.endswith("/loss")], {}),
        *(
            (f"Each source's {name}", [k for k in keys if k.startswith("sources/") and k.endswith(name)], {})
            for name in ("loss", "tokens")
        ),
        ("Gradient norm", ["grad_norm"], log_scale),
        ("Learning rate", ["lr"], {"exponentformat": "e", **from_zero}),
        ("Tokens a second", ["tokens_per_s"], from_zero),
        ("MFU", ["mfu"], {"tickformat": ".0%", **from_zero}),
        ("Peak memory", ["memory_bytes"], {"tickformat": "~s", "ticksuffix": "B", **from_zero}),
        ("Seconds a step", ["time/step"], log_scale),
        ("Expert load (1 is even)", [key for key in keys if key.startswith("experts/")], from_zero),
        ("Auxiliary loss", ["aux_loss"], {}),
    ]
    held_out_sizes = [key for key in keys if key.startswith("eval/") and "/sources/" in key]
    drawn = {*_NOT_DRAWN, *held_out_sizes, *phases, *(key for _, members, _ in usual for key in members)}
    charts = [
        Chart(title, _lines(runs, members, axis))
        for title, members, axis in usual
        if set(members) & set(keys)
    ]
    if phases:
        charts.append(Chart("Where a step's time goes (mean seconds)", _phases(runs, phases)))
    others = _grouped([key for key in keys if key not in drawn])
    own = [Chart(title, _lines(runs, members, {})) for title, members in others.items()]
    losses = sum(chart.title.lower().endswith("loss") for chart in charts[:2])
    return charts[:losses] + own + charts[losses:]


def _grouped(keys: list[str]) -> dict[str, list[str]]:
    """A task's metric shares a chart with its held-out values, and the rewards share one."""
    groups: dict[str, list[str]] = {}
    for key in keys:
        rest = key.removeprefix("eval/")
        name = next((name for name in (rest, rest.partition("/")[2]) if name in keys), key)
        groups.setdefault("rewards" if name.startswith("rewards/") else name, []).append(key)
    return groups


def _text(name: str) -> str:
    """Escape a label, since plotly reads tags and links in it."""
    return html.escape(name, quote=False)


def _lines(runs: Sequence[ReportedRun], keys: list[str], axis: dict[str, Any]) -> dict[str, Any]:
    traces, rules = [], []
    for place, (run, colour) in enumerate(zip(runs, COLOURS, strict=False)):
        for key, dash in zip(keys, itertools.cycle(_DASHES)):
            if key in run.series:
                steps, values = thin(run.series[key])
                label = run.name if len(keys) == 1 else key if len(runs) == 1 else f"{run.name}: {key}"
                trace = {"x": steps.tolist(), "y": values.tolist(), "name": _text(label)}
                trace |= {"line": {"color": colour, "width": 1.5, "dash": dash}, "marker": {"size": 5}}
                trace["mode"] = "lines" if len(steps) > 30 else "lines+markers"
                traces.append(trace | {"opacity": 0.7 if len(runs) > 1 else 1})
        for kind, (symbol, _, height) in MARKS.items():
            if marks := thin_marks([mark for mark in run.marks if mark.kind == kind]):
                heights = [height + math.copysign(0.04 * place, 0.5 - height)] * len(marks)
                trace = {"x": [mark.step for mark in marks], "y": heights, "yaxis": "y2", "name": kind}
                trace["text"] = [_text(f"{run.name}, step {mark.step}: {mark.text}") for mark in marks]
                trace["marker"] = {"symbol": symbol, "color": colour, "size": 8}
                traces.append(trace | {"mode": "markers", "hoverinfo": "text", "showlegend": False})
            if kind == "layout change":
                line = {"color": colour, "width": 1, "dash": "dot"}
                rule = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": line}
                rules += [rule | {"x0": mark.step, "x1": mark.step} for mark in marks]
    layout = {
        "xaxis": {"title": {"text": "step", "standoff": 4}, "zeroline": False},
        "yaxis": axis,
        "yaxis2": {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True},
        "shapes": rules,
        "showlegend": len(keys) > 1,
    }
    return {"data": traces, "layout": layout}


def _phases(runs: Sequence[ReportedRun], phases: list[str]) -> dict[str, Any]:
    """A bar of each run's mean step. A phase of only some steps, such as evaluation, is spread over all."""

    def mean(run: ReportedRun, key: str) -> float:
        return float(run.series[key].values.sum() / len(run.series["step"].steps)) if key in run.series else 0

    names = [_text(run.name) for run in runs]
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "y": names,
            "x": [mean(run, key) for run in runs],
            "name": _text(key.removeprefix("time/")),
        }
        for key in phases
    ]
    axis = {"type": "category", "autorange": "reversed", "automargin": True}
    shades = ["#6b4c9a", "#94a3b8", "#334155", "#c9a227", "#5fa8a0", "#b5655b"]
    return {"data": bars, "layout": {"barmode": "stack", "yaxis": axis, "colorway": shades}}
