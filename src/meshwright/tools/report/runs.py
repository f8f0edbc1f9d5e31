"""Reading a run's folder, which may be live, and thinning what is too long to draw."""

import json
import os
import sys
import tomllib
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshwright.errors import InputError
from meshwright.observe import history
from meshwright.observe.events import read_events
from meshwright.observe.samples import Sample, read_samples

MAX_RUNS = 10
MAX_METRICS = 200
BUCKETS = 1000
SAMPLED_STEPS = 10


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


class Mark(NamedTuple):
    kind: str
    step: int
    text: str


@dataclass(frozen=True)
class ReportedRun:
    name: str
    series: dict[str, Series]
    """The finite values of each metric."""
    left_out: int
    """How many metrics were not read, because of `MAX_METRICS`."""
    marks: list[Mark]
    layout: str
    settings: dict[str, str]
    samples: dict[int, list[Sample]] = field(default_factory=dict)
    """Those of the first and the last steps that have any."""


def read_runs(folders: Sequence[Path]) -> list[ReportedRun]:
    """Read the runs, and name each by as much of its path as tells it from the others."""
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    if len(paths) > MAX_RUNS:
        raise InputError(f"A report overlays at most {MAX_RUNS} runs, not {len(paths)}.")
    common = os.path.commonpath([path.parent for path in paths])
    runs = []
    for path in paths:
        try:
            if not (path / history.FILE).is_file():
                raise InputError(f"{path} is not a run's folder: it has no {history.FILE}.")
            runs.append(_read_run(path, os.fsencode(path.relative_to(common)).decode(errors="replace")))
        except OSError as error:
            raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    return runs


def _read_run(folder: Path, name: str) -> ReportedRun:
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))
    left_out, marks, layout, events = set(), [], "", read_events(folder)
    reasons = {event.step: event.text for event in events if event.kind == "skip"}
    for record in history.read_history(folder):
        if not 0 <= (step := record["step"]) < 2**53:
            continue
        if record.get("skipped"):
            marks.append(Mark("skipped step", step, reasons.get(step, "skipped")))
        for key, value in record.items():
            if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
                if key in points or len(points) < MAX_METRICS:
                    points[key].extend((step, value))
                else:
                    left_out.add(key)
    for event in events:
        if event.kind == "checkpoint":
            marks.append(Mark("checkpoint", event.step, "checkpoint"))
        elif event.kind == "rollback":
            marks.append(Mark("rollback", event.step, event.text))
        elif event.kind == "start":
            if event.step and layout and event.layout != layout:
                marks.append(Mark("layout change", event.step, f"from {layout} to {event.layout}"))
            elif event.step:
                marks.append(Mark("resume", event.step, "resumed"))
            layout = event.layout
    series = {key: Series(*np.frombuffer(pairs).reshape(-1, 2).T) for key, pairs in points.items()}
    sampled = list(read_samples(folder).items())
    samples = dict(sampled[:1] + sampled[1 - SAMPLED_STEPS :])
    return ReportedRun(name, series, len(left_out), marks, layout, _settings(folder / "config.toml"), samples)


def _settings(path: Path) -> dict[str, str]:
    """The run's settings by dotted key. They are not validated, since another version may have run it."""

    def flat(table: dict[str, Any], prefix: str) -> dict[str, str]:
        found: dict[str, str] = {}
        for key, value in table.items():
            if isinstance(value, dict):
                found |= flat(value, f"{prefix}{key}.")
            elif isinstance(value, str):
                found[prefix + key] = value
            else:
                found[prefix + key] = json.dumps(value, default=str, ensure_ascii=False)
        return found

    try:
        return flat(tomllib.loads(path.read_text(encoding="utf-8")), "") if path.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def thin(series: Series) -> Series:
    """Keep the ends, and the lowest and highest point of each stretch, so that every spike stays."""
    if len(series.steps) <= 2 * BUCKETS:
        return series
    kept = {0, len(series.steps) - 1}
    for stretch in np.array_split(np.arange(len(series.steps)), BUCKETS):
        kept |= {stretch[series.values[stretch].argmin()], stretch[series.values[stretch].argmax()]}
    return Series(series.steps[sorted(kept)], series.values[sorted(kept)])


def thin_marks(marks: Sequence[Mark]) -> list[Mark]:
    """Keep only the first of marks that are so close that they would cover each other."""
    width = max(mark.step for mark in marks) // BUCKETS + 1 if len(marks) > BUCKETS else 1
    return list({mark.step // width: mark for mark in reversed(marks)}.values())[::-1]
