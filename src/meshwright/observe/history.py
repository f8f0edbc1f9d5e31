"""`metrics.jsonl`: one line a step, each step once."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

FILE = "metrics.jsonl"


class History:
    """Opening it at `step` drops the lines of later steps, which a resumed run will write again."""

    def __init__(self, run_dir: Path, step: int) -> None:
        self._file = (run_dir / FILE).open("a+b", buffering=0)
        self._file.truncate(
            max((end for record, end in _lines(run_dir) if record["step"] <= step), default=0)
        )

    def append(self, record: Mapping[str, Any]) -> None:
        """JSON has no NaN or infinity, so they are written as null."""
        plain = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
        line = json.dumps(plain).encode() + b"\n"
        while line:  # A full disk first shows as a short write.
            line = line[self._file.write(line) :]

    def sync(self) -> None:
        """Before a checkpoint, so that no crash leaves it ahead of the history."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def read_history(run_dir: Path) -> Iterator[dict[str, Any]]:
    """The whole lines. It is safe on a live run."""
    return (record for record, _ in _lines(run_dir))


def _lines(run_dir: Path) -> Iterator[tuple[dict[str, Any], int]]:
    end = 0
    with (run_dir / FILE).open("rb") as file:
        for line in file:
            end += len(line)
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if line.endswith(b"\n") and isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record, end
