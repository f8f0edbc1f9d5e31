"""What a person sees: the log, and a progress bar on a terminal or plain lines elsewhere."""

import logging
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

logger = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 10


class _Stdout(logging.Handler):
    """A handler that looks `sys.stdout` up each time, because the progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.capitalize()}: "
        try:
            print(prefix + self.format(record), file=sys.stdout, flush=True)
        except (OSError, ValueError):  # A closed pipe must not end a run.
            self.setLevel(logging.CRITICAL + 1)


class _LogFile(logging.FileHandler):
    """A log file that ignores failed writes, so that a full disk does not hide the run's own outcome."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def logging_to(run_dir: Path | None, rank: int) -> Iterator[None]:
    """Send the package's log to `logs/rank-N.log`, and on the main rank to the console."""
    package = logging.getLogger("meshwright")
    is_shown = any(isinstance(handler, _Stdout) for handler in package.handlers)
    handlers: list[logging.Handler] = [_Stdout()] if rank == 0 and not is_shown else []
    if run_dir is not None:
        with suppress(OSError):  # The first write that matters will say what is wrong with the disk.
            (run_dir / "logs").mkdir(parents=True, exist_ok=True)
            handlers.append(
                _LogFile(run_dir / "logs" / f"rank-{rank}.log", encoding="utf-8", errors="replace")
            )
            handlers[-1].setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    handlers.append(logging.NullHandler())  # Or Python would print the other ranks' warnings too.
    level = package.level
    package.setLevel(level or logging.INFO)
    for handler in handlers:
        package.addHandler(handler)
    try:
        yield
    finally:
        package.setLevel(level)
        for handler in handlers:
            package.removeHandler(handler)
            handler.close()


def show_evaluation(record: Mapping[str, Any]) -> None:
    if evaluated := [f"{key} {value:.4f}" for key, value in record.items() if key.startswith("eval/")]:
        logger.info("step %d  %s", record["step"], "  ".join(evaluated))


class StepDisplay:
    def __init__(self, step: int, last_step: int) -> None:
        self._first, self._last = step + 1, last_step
        self._first_done = self._printed = 0.0
        columns = (
            BarColumn(bar_width=16),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
        )
        self._bar = Progress(*columns, refresh_per_second=2, disable=not sys.stdout.isatty())
        self._task = self._bar.add_task("", completed=step, total=last_step)
        if not self._bar.disable:
            self._bar.start()

    def show(self, record: Mapping[str, Any]) -> None:
        step, now = record["step"], time.monotonic()
        if step == self._first:  # It warms up, so the time left is judged by the steps after it.
            self._first_done = now
        seconds = (
            (now - self._first_done) / (step - self._first) if step > self._first else record["time/step"]
        )
        left = timedelta(seconds=round(seconds * (self._last - step)))
        text = (
            f"loss {record['loss']:.4f}  {record['tokens_per_s']:,.0f} tokens/s  MFU {record['mfu']:.0%}  "
            f"{record['memory_bytes'] / 1e9:.1f} GB  {left} left"
        )
        self._bar.update(self._task, completed=step, description=text)
        is_due = step in (self._first, self._last) or now - self._printed >= _SECONDS_BETWEEN_LINES
        if self._bar.disable and is_due:
            self._printed = now
            logger.info("step %d/%d  %s", step, self._last, text)
        show_evaluation(record)

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
