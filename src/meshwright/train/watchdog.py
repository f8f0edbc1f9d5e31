"""Finding the rank that hangs or failed first, without a collective.

A thread on each rank posts where the rank is to a file in the run's folder. Files still answer
when a process group is stuck, and when the rank that serves the store is the one that has stopped.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import psutil

from meshwright.train.failures import NO_PROGRESS, Failure, Hang, after_peer

SETUP = "setup"
_PATIENCE_SEC = 10  # How long a rank may take to stop by itself after another has failed.
_WAITS = ("torch/distributed/", "meshwright/runtime/session.py", "meshwright/train/saving.py")


@dataclass(frozen=True)
class Status:
    rank: int
    host: str
    step: int
    phase: str
    phases_done: int
    stack: str
    waiting: bool
    """Whether the stack ends in a wait for other ranks."""
    time: float


class Watchdog:
    """Ends the process once the thread that made it has stood still for `timeout` seconds."""

    def __init__(self, board: Path, rank: int, world_size: int, timeout: float) -> None:
        self.board, self._rank, self._world_size, self._timeout = board, rank, world_size, timeout
        self.step, self.phase, self._phases_done = 0, SETUP, 0
        self._tick = min(max(timeout / 20, 0.05), 1)
        self._watched = threading.get_ident()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def advance(self, step: int, phase: str) -> None:
        self.step, self.phase, self._phases_done = step, phase, self._phases_done + 1

    def record(self, text: str) -> None:
        """Add to this rank's log and not to the console, where only the first failure belongs."""
        log = self.board.parent / f"rank-{self._rank}.log"
        with contextlib.suppress(OSError), log.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} ERROR {text}")

    def claim(self, message: str) -> bool:
        """Post why the job ends. False if another rank has done so already."""
        try:
            self.board.mkdir(parents=True, exist_ok=True)
            with (self.board / "failure").open("x", errors="replace") as file:
                file.write(message)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def first_failure(self) -> str | None:
        try:
            return (self.board / "failure").read_text(errors="replace")
        except OSError:
            return None

    def describe_hang(self) -> str:
        posted = [self._read(rank) for rank in range(self._world_size)]
        known = [status for status in posted if status is not None] or [self._status()]
        silent = [status for status in known if time.time() - status.time > self._timeout / 2]
        suspects = silent or [status for status in known if not status.waiting] or known
        stuck = min(suspects, key=lambda status: status.phases_done)
        head = f"{NO_PROGRESS} for distributed.timeout_sec={self._timeout:g}."
        where = f"at step {stuck.step}, in {stuck.phase}"
        if silent:
            return f"{head} Rank {stuck.rank} on {stuck.host} does not answer; it was last seen {where}."
        if None in posted and len(known) > 1 and stuck.waiting:
            return f"{head} Rank {posted.index(None)} does not answer; the others wait {where}."
        return f"{head} Rank {stuck.rank} on {stuck.host} is stuck {where}:\n{stuck.stack}"

    def _watch(self) -> None:
        # Counting ticks, not seconds, leaves out time in which the whole job was suspended.
        place, still, since_failure, posted_at = None, 0.0, 0.0, -float("inf")
        while True:
            if time.monotonic() - posted_at >= min(self._timeout / 20, 10):
                self._post()
                posted_at = time.monotonic()
            if self._stopped.wait(self._tick):
                return
            now = self._place()
            still, place = still + self._tick if now == place else 0, now
            # Just ahead of the groups' own timeout, at which NCCL aborts the process without a word.
            # Set-up may wait for hours on the workers that tokenize.
            if still >= self._timeout - 3 * self._tick and self.phase != SETUP:
                self._end(Failure.of(Hang(self.describe_hang()), self._rank))
            if (failure := self.first_failure()) is not None:
                since_failure += self._tick
                if since_failure >= _PATIENCE_SEC:
                    self._end(Failure.of(after_peer(failure), self._rank))

    def _end(self, failure: Failure) -> None:
        """The watched thread cannot be interrupted, so the process ends here."""
        self.record(f"{failure.message}\nThis rank was at:\n{self._status().stack}\n")
        first = self.claim(failure.message)
        if not failure.tell_launcher() and first:
            print(failure.message, file=sys.stderr, flush=True)
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.send_signal(signal.SIGKILL)
        os._exit(1)

    def _frame(self) -> FrameType | None:
        return sys._current_frames().get(self._watched)

    def _place(self) -> tuple[int, ...]:
        frame = self._frame()
        return (self._phases_done, id(frame.f_code), frame.f_lasti) if frame else ()

    def _status(self) -> Status:
        frames = traceback.extract_stack(self._frame(), limit=12)
        waiting = any(path in frame.filename for frame in frames[-3:] for path in _WAITS)
        stack = "".join(traceback.format_list(frames)).rstrip()
        where = (self.step, self.phase, self._phases_done)
        return Status(self._rank, socket.gethostname(), *where, stack, waiting, time.time())

    def _post(self) -> None:
        with contextlib.suppress(OSError):  # A full disk is reported by whoever needs it.
            self.board.mkdir(parents=True, exist_ok=True)
            (draft := self.board / f"{self._rank}.new").write_text(json.dumps(vars(self._status())))
            draft.replace(self.board / f"{self._rank}.json")

    def _read(self, rank: int) -> Status | None:
        try:
            return Status(**json.loads((self.board / f"{rank}.json").read_text()))
        except (OSError, ValueError):
            return None


def remove_boards(logs: Path, but: Path) -> None:
    """Remove what earlier jobs in the same folder posted."""
    for board in logs.glob(".watch-*"):
        if board != but:
            shutil.rmtree(board, ignore_errors=True)
