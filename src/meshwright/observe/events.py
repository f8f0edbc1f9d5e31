"""`events.jsonl`: when a run started, resumed, saved and passed over steps. It outlasts pruning."""

import json
import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from meshwright.errors import InputError, check_version

logger = logging.getLogger(__name__)
FILE = "events.jsonl"
VERSION = 1
Kind = Literal["start", "checkpoint", "skip", "rollback", "change", "notice", "finish"]


@dataclass(frozen=True)
class Event:
    kind: Kind
    step: int
    """The steps taken before the event. A start at a step above 0 is a resume."""
    layout: str
    text: str = ""
    """What was done and why, or the checkpoint that a `start` branched from."""
    total_steps: int | None = None
    """The run's length at a `start`."""


def record_event(run_dir: Path, event: Event) -> None:
    """Append an event. Only one rank calls this, and a failed write only warns."""
    values = {key: value for key, value in vars(event).items() if value not in (None, "")}
    line = json.dumps({"format_version": VERSION, **values, "time": time.time()}).encode() + b"\n"
    try:
        with (run_dir / FILE).open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            is_torn = file.read(1) not in (b"", b"\n")
            file.write(b"\n" + line if is_torn else line)
    except OSError as error:
        logger.warning("Could not write %s: %s.", run_dir / FILE, error.strerror)


def read_events(run_dir: Path) -> list[Event]:
    """The events that led to the run as it stands: a start undoes whatever came after its step."""
    path, events = run_dir / FILE, list[Event]()
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        try:
            values = json.loads(line)
            check_version(path, values["format_version"], VERSION)
            text, total = str(values.get("text", "")), int(values.get("total_steps", 0)) or None
            event = Event(values["kind"], int(values["step"]), values["layout"], text, total)
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            continue
        if event.kind == "start":
            events = [earlier for earlier in events if event.step and earlier.step <= event.step]
        events.append(event)
    return events
