"""This node's ranks, for one attempt at the job: starting them, signalling them, and how they ended."""

import contextlib
import multiprocessing.connection
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from meshwright.guards.failures import Failure
from meshwright.guards.signals import STOP_SIGNALS, StopRequests, handling_stop_signals
from meshwright.launch.ranks import Rank, start_rank
from meshwright.runtime.environment import JOB_VARIABLE

LOOPBACK, PREEMPTED = "127.0.0.1", 75
_FINISH_LOGS_SEC = 2  # How long the other ranks may write their logs, once the cause is known.
CAUSE_SEC = 10  # How long to wait for the cause, while ranks only report that they lost another.


class Stopped(Exception):
    """A signal came while no rank had anything to save."""


@dataclass(frozen=True)
class Attempt:
    """One start of a job's ranks, on a fixed set of nodes."""

    job: str
    number: int
    nodes: list[str]
    address: str
    port: int
    """Where the first node's launcher serves the store through which the ranks connect."""


def serve_store(address: str) -> dist.TCPStore:
    """A store on a free port. For the loopback address, only this machine can reach it."""
    is_local = address == LOOPBACK
    both = (
        {"family": socket.AF_INET6, "dualstack_ipv6": True}
        if not is_local and socket.has_dualstack_ipv6()
        else {}
    )
    listener = socket.create_server((LOOPBACK if is_local else "", 0), **both)  # type: ignore[arg-type]
    port = listener.getsockname()[1]
    return dist.TCPStore(LOOPBACK, port, None, True, multi_tenant=True, master_listen_fd=listener.detach())


class Group:
    """It runs the pickled function and arguments of `call` on `nproc` ranks."""

    def __init__(self, call: bytes, nproc: int, *, fork: bool) -> None:
        self._call, self.nproc, self._fork = call, nproc, fork
        self._ranks: list[Rank] = []
        self.signals: list[int] = []
        """Those that the launcher has got."""
        self.is_interruptible = True
        """Whether a signal that comes while there are no ranks raises `Stopped`."""

    def passing_on_signals(self) -> contextlib.AbstractContextManager[None]:
        """Ask the ranks to save and stop on a signal, and wait for them however long that takes."""
        requests = StopRequests()
        self.signals = requests.signals

        def on_signal(number: int, _: object) -> None:
            requests.on_signal(number)
            if not self._ranks and self.is_interruptible:
                raise Stopped
            if number == signal.SIGINT and self._ranks:
                os.write(2, b"\nSaving, then stopping. A second Ctrl-C stops at once.\n")
            if len(requests.signals) == 1:
                self.send(signal.SIGUSR1 if number == signal.SIGINT else number)

        return handling_stop_signals(on_signal)

    @contextlib.contextmanager
    def running(self, attempt: Attempt, node: int) -> Iterator[None]:
        """Start the ranks of the attempt's `node`-th node. At the end, those that are left are killed."""
        shared = {
            "WORLD_SIZE": len(attempt.nodes) * self.nproc,
            "LOCAL_WORLD_SIZE": self.nproc,
            "GROUP_RANK": node,
            "MASTER_ADDR": attempt.address,
            "MASTER_PORT": attempt.port,
            "TORCHELASTIC_RESTART_COUNT": attempt.number,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            JOB_VARIABLE: f"{attempt.job}/{attempt.number}",
        }
        is_local = attempt.address == LOOPBACK and sys.platform == "linux"
        defaults, ranks = {"GLOO_SOCKET_IFNAME": "lo"} if is_local else {}, []
        with tempfile.TemporaryDirectory(prefix="meshwright-") as folder:
            try:
                for local in range(self.nproc):
                    place = {**shared, "RANK": (number := node * self.nproc + local), "LOCAL_RANK": local}
                    env = {**defaults, **os.environ, **{key: str(value) for key, value in place.items()}}
                    ranks.append(start_rank(self._call, number, env, Path(folder), fork=self._fork))
                self._ranks = ranks
                if self.signals:
                    self.send(signal.SIGTERM)
                yield
            finally:
                for rank in ranks:
                    rank.kill()
                for rank in ranks:
                    rank.process.join(30)
                self._ranks = []

    def send(self, number: int) -> None:
        for rank in self._ranks:
            rank.send(number)

    def wait(self, seconds: float) -> list[Any] | Failure | None:
        """The ranks' results, or the first cause of their failure, or None if they are still running."""
        self._wait(seconds)
        running = self._running()  # Before `_failures`, since a rank may fail between the two calls.
        if self._failures():
            return self._first_failure()
        return None if running else [rank.result() for rank in self._ranks]

    def was_stopped(self, failure: Failure) -> bool:
        """Whether the failure is only that of a signal before training began."""
        died_of = {-(rank.process.exitcode or 0) for rank in self._ranks}
        return bool(died_of & set(STOP_SIGNALS) or (self.signals and failure.kind == "peer"))

    def _running(self) -> list[Rank]:
        return [rank for rank in self._ranks if rank.process.is_alive()]

    def _failures(self) -> list[Failure]:
        return [failure for rank in self._ranks if (failure := rank.failure())]

    def _wait(self, seconds: float) -> None:
        if running := self._running():
            multiprocessing.connection.wait([rank.process.sentinel for rank in running], seconds)

    def _first_failure(self) -> Failure:
        began = time.monotonic()
        while True:
            running = self._running()
            first = min(self._failures(), key=lambda failure: (failure.kind == "peer", failure.time))
            patience = CAUSE_SEC if first.kind == "peer" else _FINISH_LOGS_SEC
            if not running or time.monotonic() - began > patience:
                return first
            self._wait(0.1)
