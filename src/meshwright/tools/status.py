"""A few lines on how a run is doing. It changes nothing, and needs no torch."""

import fcntl
import json
import statistics
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from meshwright.checkpoint.folders import list_checkpoints
from meshwright.checkpoint.home import follow, local_run
from meshwright.errors import InputError
from meshwright.observe import history
from meshwright.observe.events import Event, read_events
from meshwright.runtime.urls import Location, locate
from meshwright.tools.tables import format_table

RECENT_STEPS, RECENT_EVENTS = 20, 5
_SILENCE_SEC = 30


def describe_status(path: str) -> str:
    home, folder = follow(path), local_run(locate(path))
    if not (folder / history.FILE).is_file():
        if _is_alive(home):
            return format_table([("state", "starting")])
        raise InputError(f"{path} is not a run's folder: it has no {history.FILE}.")
    events, is_alive = read_events(folder), _is_alive(home)
    lines, evaluated = deque[dict[str, Any]](maxlen=RECENT_STEPS), list[dict[str, Any]]()
    for line in history.read_history(folder):
        lines += [line] if line["step"] else []
        evaluated = evaluated if line.get("eval/loss") is None else [line]
    total = next((event.total_steps for event in reversed(events) if event.kind == "start"), None)
    step = lines[-1]["step"] if lines else 0
    is_done = step == total or any(event.kind == "finish" for event in events[-1:])
    state = "running" if is_alive else "finished" if is_done else "not running"
    if isinstance(locate(path), Path):
        state += f"; it last wrote {_duration(time.time() - (folder / history.FILE).stat().st_mtime)} ago"
    rows = [("state", state), ("step", f"{step:,} of {total:,}" if total else f"{step:,}")]
    if lines:
        loss = lines[-1].get("loss")
        held_out = "".join(f"; held out {e['eval/loss']:.4f} at step {e['step']:,}" for e in evaluated)
        seconds, speed = (
            statistics.median(e.get(key) or 0 for e in lines) for key in ("time/step", "tokens_per_s")
        )
        rows.append(("loss", ("not finite" if loss is None else f"{loss:.4f}") + held_out))
        rows.append(("speed", f"{speed:,.0f} tokens/s, {seconds:.3g} s a step"))
        rows += (
            [("time left", _duration(seconds * (total - step)))]
            if total and total > step and not is_done
            else []
        )
    saved = list_checkpoints(home)
    rows.append(("checkpoint", f"step {saved[-1][0]:,}" if saved else "none"))
    notable = [event for event in events if event.kind != "checkpoint"][-RECENT_EVENTS:]
    rows += [("" if place else "events", _describe(event)) for place, event in enumerate(notable)]
    return format_table(rows)


def _is_alive(home: Location) -> bool:
    """A job holds the lock of its folder, or beats in its store."""
    if not isinstance(home, Path):
        with suppress(FileNotFoundError, ValueError):
            beats = [json.loads((home / ".beats" / name).read_bytes()) for name in (home / ".beats").files()]
            return any(time.time() - beat["time"] < _SILENCE_SEC for beat in beats)
        return False
    try:
        with (home / ".lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _describe(event: Event) -> str:
    if event.kind == "start":
        return f"step {event.step:,}: {'resumed' if event.step else 'started'} on {event.layout}"
    return f"step {event.step:,}: {event.text}"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(max(seconds, 0))))
