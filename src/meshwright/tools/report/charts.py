"""Runs as plotly figures. A run has one colour throughout."""

import html
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from meshwright.tools.report.runs import Run, thin, thin_marks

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
# Each kind's symbol in plotly and as a character, and its height in a chart; later runs' lie further in.
MARKS = {
    "checkpoint": ("triangle-up", "▲", 0.02),
    "resume": ("triangle-right", "▶", 0.97),
    "layout change": ("diamond", "◆", 0.97),
    "skipped step": ("x", "✖", 0.97),
}
_DASHES = ("solid", "dot", "dash", "dashdot", "longdash")
_NOT_DRAWN = ("step", "tokens", "skipped")


class Chart(NamedTuple):
    title: str
    figure: dict[str, Any]


def draw(runs: Sequence[Run]) -> list[Chart]:
    """The trainer's metrics, then a chart for each other one. What no run has is left out."""
    keys = list(dict.fromkeys(key for run in runs for key in run.series))
    phases = [key for key in keys if key.startswith("time/") and key != "time/step"]
    log_scale = {"type": "log", "nticks": 4, "tickformat": "~g"}  # Or the tick at 0.2 would read "2".
    usual: list[tuple[str, list[str], dict[str, Any]]] = [
        ("Loss", ["loss"], {}),
        ("Evaluation loss", [key for key in keys if key.startswith("eval/") and key.endswith("/loss")], {}),
        ("Gradient norm", ["grad_norm"], log_scale),
        ("Learning rate", ["lr"], {"exponentformat": "e", "rangemode": "tozero"}),
        ("Tokens a second", ["tokens_per_s"], {"rangemode": "tozero"}),
        ("MFU", ["mfu"], {"tickformat": ".0%", "rangemode": "tozero"}),
        ("Peak memory", ["memory_bytes"], {"tickformat": "~s", "ticksuffix": "B", "rangemode": "tozero"}),
        ("Seconds a step", ["time/step"], log_scale),
        (
            "Expert load (1 is even)",
            [key for key in keys if key.startswith("experts/")],
            {"rangemode": "tozero"},
        ),
        ("Auxiliary loss", ["aux_loss"], {}),
    ]
    drawn = {*_NOT_DRAWN, *phases, *(key for _, members, _ in usual for key in members)}
    charts = [
        Chart(title, _lines(runs, members, axis))
        for title, members, axis in usual
        if set(members) & set(keys)
    ]
    if phases:
        charts.append(Chart("Where a step's time goes (mean seconds)", _phases(runs, phases)))
    return charts + [Chart(key, _lines(runs, [key], {})) for key in keys if key not in drawn]


def _text(name: str) -> str:
    """plotly reads tags and links in its labels."""
    return html.escape(name, quote=False)


def _lines(runs: Sequence[Run], keys: list[str], axis: dict[str, Any]) -> dict[str, Any]:
    traces, rules = [], []
    for place, (run, colour) in enumerate(zip(runs, COLOURS, strict=False)):
        for index, key in enumerate(keys):
            if key in run.series:
                steps, values = thin(run.series[key])
                label = ": ".join([run.name] * (len(runs) > 1 or len(keys) == 1) + [key] * (len(keys) > 1))
                line = {"color": colour, "width": 1.5, "dash": _DASHES[index % len(_DASHES)]}
                trace = {"x": steps.tolist(), "y": values.tolist(), "name": _text(label), "line": line}
                trace["opacity"] = 0.7 if len(runs) > 1 else 1
                traces.append(
                    trace | {"mode": "lines" if len(steps) > 30 else "lines+markers", "marker": {"size": 5}}
                )
        for kind, (symbol, _, height) in MARKS.items():
            if marks := thin_marks([mark for mark in run.marks if mark.kind == kind]):
                trace = {
                    "x": [mark.step for mark in marks],
                    "y": [height + math.copysign(0.04 * place, 0.5 - height)] * len(marks),
                    "yaxis": "y2",
                    "name": kind,
                }
                trace |= {"text": [_text(f"{run.name}, step {mark.step}: {mark.text}") for mark in marks]}
                marker = {"symbol": symbol, "color": colour, "size": 8}
                traces.append(
                    trace | {"mode": "markers", "marker": marker, "hoverinfo": "text", "showlegend": False}
                )
            if kind == "layout change":
                rule = {
                    "type": "line",
                    "yref": "paper",
                    "y0": 0,
                    "y1": 1,
                    "line": {"color": colour, "width": 1, "dash": "dot"},
                }
                rules += [rule | {"x0": mark.step, "x1": mark.step} for mark in marks]
    layout = {
        "xaxis": {"title": {"text": "step", "standoff": 4}, "zeroline": False},
        "yaxis": axis,
        "yaxis2": {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True},
        "shapes": rules,
        "showlegend": len(keys) > 1,
    }
    return {"data": traces, "layout": layout}


def _phases(runs: Sequence[Run], phases: list[str]) -> dict[str, Any]:
    """A phase that only some steps have, such as evaluation, is spread over all of them."""

    def mean(run: Run, key: str) -> float:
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
