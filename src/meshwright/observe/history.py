"""`metrics.jsonl`, which has one line for each step."""

import json
import math
import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from meshwright.config.load import FORMAT_VERSION
from meshwright.errors import check_version
from meshwright.runtime.disk import write_atomically

FILE = "metrics.jsonl"


class History:
    """The file, open for appending. Lines after `step` are dropped, since a resumed run writes them again."""

    def __init__(self, run_dir: Path, step: int) -> None:
        path = run_dir / FILE
        ends = (end for record, end in _lines(run_dir) if step and record["step"] <= step)
        size = max(ends, default=0) if path.exists() else 0
        # It becomes a new file, so that a job which was replaced can only write to the old one.
        write_atomically(path, path.read_bytes()[:size] if size else b"", durable=size > 0)
        self._file = path.open("ab", buffering=0)

    def append(self, record: Mapping[str, Any]) -> None:
        """Write one line. JSON has no NaN or infinity, so they become null."""
        plain = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
        line = json.dumps(plain).encode() + b"\n"
        while line:  # A full disk first shows as a short write.
            line = line[self._file.write(line) :]

    def sync(self) -> None:
        """Flush to disk. Call this before a save, so that no crash leaves a checkpoint ahead of the file."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def check_run_version(run_dir: Path) -> None:
    """Refuse a run of an unknown version. The run's `config.toml` records it for `metrics.jsonl` too."""
    try:
        config = tomllib.loads((run_dir / "config.toml").read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError):  # A missing or broken file names no version.
        return
    check_version(run_dir / "config.toml", config.get("format_version", FORMAT_VERSION), FORMAT_VERSION)


def read_history(run_dir: Path) -> Iterator[dict[str, Any]]:
    """Read the complete lines, also while the run is writing more."""
    check_run_version(run_dir)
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
