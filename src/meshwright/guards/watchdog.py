"""Finding the rank that hangs or failed first, without a collective.

A thread on each rank writes the rank's status to a file in the board, a hidden folder among the run's logs.
Files can still be read when a process group is stuck, or when the rank that serves the store has stopped.
"""

import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from meshwright.guards.failures import NO_PROGRESS, Failure, Hang, PeerLost, after_peer
from meshwright.guards.stacks import calls_in
from meshwright.runtime import recorder
from meshwright.runtime.disk import write_atomically

SETUP = "setup"
_PATIENCE_SEC = 10  # How long a rank may take to stop by itself after another has failed.
_OWN_ERROR_SEC = 2  # A fault of this rank's device breaks NCCL too. The step raises it within this time.
# A rank whose stack ends in one of these files is waiting for other ranks.
_WAITS = ("torch/distributed/", "meshwright/runtime/session.py", "meshwright/checkpoint/background.py")


@dataclass(frozen=True)
class RankStatus:
    rank: int
    host: str
    step: int
    phase: str
    phases_done: int
    collectives: int
    """How many collectives the rank has queued."""
    stack: str
    waiting: bool
    """Whether the rank has a collective that is not finished, or its stack ends in a wait for other ranks."""
    on_device: bool
    """Whether that collective is NCCL's."""
    time: float


class Clock:
    """Measures the time in which this process could run, which leaves out a suspension of the whole job."""

    def __init__(self, longest_gap: float) -> None:
        self._longest_gap = longest_gap
        self._wall, self._cpu = time.monotonic(), time.process_time()

    def lap(self) -> float:
        """The seconds since the last call."""
        wall, cpu = time.monotonic(), time.process_time()
        passed, worked = wall - self._wall, cpu - self._cpu
        self._wall, self._cpu = wall, cpu
        # A thread that holds the GIL delays the caller too, but the process works meanwhile.
        return passed if passed - worked <= self._longest_gap else worked


class Watchdog:
    """Ends the process once the thread that made it has stood still for `timeout` seconds, or NCCL fails.

    If `dumps` is given, NCCL's flight record goes to that prefix followed by the rank's number.
    """

    def __init__(
        self, board: Path, rank: int, world_size: int, timeout: float, dumps: str | None = None
    ) -> None:
        self.board, self._rank, self._world_size, self._timeout = board, rank, world_size, timeout
        self.step, self.phase, self._phases_done = 0, SETUP, 0
        self._tick = min(max(timeout / 20, 0.05), 1)
        self._dumps, self._dumped = dumps, False
        self.is_replaced: Callable[[], bool] = lambda: False
        self._watched = threading.get_ident()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def start(self) -> None:
        with contextlib.suppress(OSError):  # Only now, so that a folder which is renamed does not come back.
            self.board.mkdir(parents=True, exist_ok=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def advance(self, step: int, phase: str) -> None:
        self.step, self.phase, self._phases_done = step, phase, self._phases_done + 1

    def record(self, text: str) -> None:
        """Write to this rank's log only. The console shows just the job's first failure."""
        log = self.board.parent / f"rank-{self._rank}.log"
        with contextlib.suppress(OSError), log.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} ERROR {text}")

    def claim(self, message: str) -> bool:
        """Report to the other ranks why the job ends. Return False if one of them has done so already."""
        try:
            self.board.mkdir(exist_ok=True)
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
        head = f"{NO_PROGRESS} for distributed.timeout_sec={self._timeout:g}."
        blame = _blame(posted, self._status(), time.time() - self._timeout / 2, self._dumps is not None)
        report = f"{head} {blame}"
        if self._dumps is None:
            return report
        folder, prefix = os.path.split(self._dumps)
        command = shlex.join(["torchfrtrace", folder or ".", "--prefix", prefix])
        return f"{report}\nNCCL's flight recorder has each rank's last collectives: {command}"

    def lost_peer(self) -> PeerLost:
        """This rank's error once a connection to another has broken."""
        if first := self.first_failure():
            return after_peer(first)
        lost = f"Rank {self._rank} lost contact with another rank {self.where()}"
        return PeerLost(f"{lost}: that rank has died or was killed.")

    def where(self) -> str:
        return "in set-up" if self.phase == SETUP else f"at step {self.step}, in {self.phase}"

    def _watch(self) -> None:
        clock = Clock(longest_gap=max(5 * self._tick, min(self._timeout / 4, 30)))
        place, still, since_failure, since_error, posted_at = None, 0.0, 0.0, 0.0, -float("inf")
        while True:
            if time.monotonic() - posted_at >= min(self._timeout / 20, 10):
                self._post(is_still=still > 0)
                posted_at = time.monotonic()
            if self._stopped.wait(self._tick):
                return
            self.end_if_replaced()
            now, passed, error = self._place(), clock.lap(), recorder.nccl_error()
            still, place = still + passed if now == place else 0, now
            # Act just before the groups' own timeout. Set-up has no limit, since tokenizing can take hours.
            is_stuck = still >= self._timeout - 3 * self._tick and self.phase != SETUP
            # NCCL counts from when a collective was queued, which can be long before the host stood still.
            if is_stuck or error == "timeout":
                self._end_hang()
            if error == "connection":
                if since_error >= _OWN_ERROR_SEC:
                    # Not posted, since a post tells the others that this rank's failure is the cause.
                    self._end(Failure.of(self.lost_peer(), self._rank), announce=True)
                since_error += passed
            if (failure := self.first_failure()) is not None:
                if failure.startswith(NO_PROGRESS):
                    self._dump()
                since_failure += passed
                if since_failure >= _PATIENCE_SEC:
                    self._end(Failure.of(after_peer(failure), self._rank), announce=False)

    def end_if_replaced(self) -> None:
        """End the process without another write, not even to the log, if the run is another job's now."""
        if self.is_replaced():
            self._exit(
                Failure("peer", "Another job has taken over the run's folder.", time.time(), True), True
            )

    def _end_hang(self) -> NoReturn:
        # Once a rank has reported the hang and ended, later reports would blame it for its silence.
        first = self.first_failure() or ""
        report = first if first.startswith(NO_PROGRESS) else self.describe_hang()
        failure, is_first = Failure.of(Hang(report), self._rank), self.claim(report)
        if self._dumps is not None:
            self._dump()
            time.sleep(2 * self._tick)  # The others write theirs when they see the claim.
        self._end(failure, announce=is_first)

    def _dump(self) -> None:
        if self._dumps is not None and not self._dumped:
            self._dumped = True
            recorder.dump(Path(f"{self._dumps}{self._rank}"))

    def _end(self, failure: Failure, *, announce: bool) -> NoReturn:
        """Report the failure and end the process, since the watched thread cannot be interrupted."""
        self.record(f"{failure.message}\nThis rank was at:\n{self._status().stack}\n")
        self._exit(failure, announce)

    def _exit(self, failure: Failure, announce: bool) -> NoReturn:
        if not failure.tell_launcher() and announce:
            print(failure.message, file=sys.stderr, flush=True)
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.send_signal(signal.SIGKILL)
        os._exit(1)

    def _place(self) -> tuple[object, ...]:
        return (self._phases_done, *calls_in(self._watched, 1))

    def _status(self, is_still: bool = True) -> RankStatus:
        frames = [
            traceback.FrameSummary(call.file, call.line, call.function)
            for call in reversed(calls_in(self._watched, 12))
        ]
        # torch reads the recorder's counters without a lock, so they are left alone while the rank moves.
        on_device = is_still and recorder.has_unfinished("nccl")
        unfinished = on_device or (is_still and recorder.has_unfinished("gloo"))
        waiting = unfinished or any(path in frame.filename for frame in frames[-3:] for path in _WAITS)
        stack = "".join(traceback.format_list(frames)).rstrip()
        where = (self.step, self.phase, self._phases_done, recorder.count_queued())
        return RankStatus(self._rank, socket.gethostname(), *where, stack, waiting, on_device, time.time())

    def _post(self, is_still: bool) -> None:
        with contextlib.suppress(OSError):  # A full disk is reported by whoever needs it.
            self.board.mkdir(exist_ok=True)
            status = json.dumps(vars(self._status(is_still)))
            write_atomically(self.board / f"{self._rank}.json", status.encode())

    def _read(self, rank: int) -> RankStatus | None:
        try:
            return RankStatus(**json.loads((self.board / f"{rank}.json").read_text()))
        except (OSError, ValueError):
            return None


def _blame(posted: list[RankStatus | None], own: RankStatus, silent_since: float, under_nccl: bool) -> str:
    """Name the rank that the others wait for: one that is silent, waits for nobody, or is furthest behind."""

    def furthest_behind(statuses: list[RankStatus]) -> RankStatus:
        return min(statuses, key=lambda status: (status.phases_done, status.collectives))

    def where(status: RankStatus) -> str:
        return f"at step {status.step}, in {status.phase}"

    known = [status for status in posted if status is not None] or [own]
    silent = [status for status in known if status.time < silent_since]
    idle = [status for status in known if not status.waiting and status.time >= silent_since]
    # Inductor launches kernels with the GIL held, so a healthy rank is silent too once its queue is full.
    stuck = furthest_behind((idle or silent if under_nccl else silent or idle) or known)
    who = f"Rank {stuck.rank} on {stuck.host}"
    if silent:
        report = f"{who} does not answer; it was last seen {where(stuck)}."
        if stuck in idle:
            report = f"{who} is stuck {where(stuck)}:\n{stuck.stack}"
        if others := [str(status.rank) for status in silent if status is not stuck]:
            listed = ", ".join(others[:16]) + (f" and {len(others) - 16} more" if len(others) > 16 else "")
            report += f"\nOther ranks that do not answer: {listed}."
            if under_nccl:
                report += " A rank that waits for its device in compiled code cannot answer."
        return report
    if None in posted and len(known) > 1 and stuck.waiting:
        return f"Rank {posted.index(None)} does not answer; the others wait {where(stuck)}."
    if all(status.on_device for status in known) and len({status.collectives for status in known}) == 1:
        return (
            f"Every rank has queued {stuck.collectives} collectives and waits for its device, so a device or "
            f"a link has stopped, or the ranks' collectives do not match. {who} waits {where(stuck)}:\n"
            f"{stuck.stack}"
        )
    return f"{who} is stuck {where(stuck)}:\n{stuck.stack}"


def remove_boards(logs: Path, but: Path) -> None:
    """Remove what earlier jobs in the same folder posted."""
    for board in logs.glob(".watch-*"):
        if board != but:
            shutil.rmtree(board, ignore_errors=True)
