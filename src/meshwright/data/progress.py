"""Showing the progress of preparing data: a bar on a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LINE_EVERY_SEC = 10


def printable(text: str) -> str:
    """Escape control characters, and characters that the terminal's encoding cannot show."""
    text = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def announce(text: str, shown: bool) -> None:
    if shown:
        print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def progress_bar(title: str, total_bytes: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Yield a function that the caller calls with the number of bytes that are done."""
    if shown and sys.stderr.isatty():
        from rich import console, progress

        label = progress.TextColumn("{task.description}", markup=False)
        columns = (label, progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
        with progress.Progress(*columns, console=console.Console(stderr=True)) as bar:
            task = bar.add_task(printable(title), total=total_bytes)
            yield lambda done: bar.update(task, completed=done)
            bar.update(task, completed=total_bytes)
        return
    last = time.monotonic()

    def report(done: int) -> None:
        nonlocal last
        if time.monotonic() - last >= LINE_EVERY_SEC:
            last = time.monotonic()
            announce(f"{title}: {done / max(total_bytes, 1):.0%}", shown)

    announce(f"{title} ({total_bytes / 1e6:,.1f} MB)", shown)
    yield report
