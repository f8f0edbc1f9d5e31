"""`samples.jsonl`: the text that the model wrote at each evaluation."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from meshwright.errors import InputError, check_version

logger = logging.getLogger(__name__)
FILE, VERSION = "samples.jsonl", 1


class Sample(NamedTuple):
    prompt: str
    text: str


def record_samples(run_dir: Path, step: int, samples: Sequence[Sample]) -> None:
    """Append a line, after ending any that a crash has cut. A failed write only warns."""
    line = json.dumps({"format_version": VERSION, "step": step, "samples": [s._asdict() for s in samples]})
    try:
        with (run_dir / FILE).open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            file.write((b"" if file.read(1) in (b"", b"\n") else b"\n") + line.encode() + b"\n")
    except OSError as error:
        logger.warning("Could not write %s: %s.", run_dir / FILE, error.strerror)


def read_samples(run_dir: Path) -> dict[int, list[Sample]]:
    """The samples by step. A step that a resume has written again replaces itself and those after it."""
    path, by_step = run_dir / FILE, dict[int, list[Sample]]()
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        try:
            values = json.loads(line)
            check_version(path, values["format_version"], VERSION)
            step, samples = (
                int(values["step"]),
                [Sample(str(s["prompt"]), str(s["text"])) for s in values["samples"]],
            )
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            continue
        by_step = {earlier: kept for earlier, kept in by_step.items() if earlier < step} | {step: samples}
    return by_step
