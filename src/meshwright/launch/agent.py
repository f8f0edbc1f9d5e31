"""One node's torch elastic agent.

Elastic gathers the nodes, numbers the ranks and starts over when a node joins. The processes are ours,
because its own are stopped with SIGTERM and 30 seconds of patience, and to a rank SIGTERM means "save".
"""

import contextlib
import logging
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.distributed.elastic.agent.server import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)

from meshwright.guards.failures import Failure
from meshwright.guards.signals import STOP_SIGNALS, StopRequests, handling_stop_signals
from meshwright.launch.nodes import Nodes
from meshwright.launch.ranks import Rank, start_rank

logger = logging.getLogger(__name__)
_FINISH_LOGS_SEC = 2  # How long the other ranks may write their logs, once the cause is known.
_CAUSE_SEC = 10  # How long to wait for the cause, while ranks only report that they lost another.


class Stopped(Exception):
    """A signal came while no rank had anything to save."""


class Agent(SimpleElasticAgent):
    """Runs `function(*args)` on this node's ranks, again after a failure if restarts are left."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        nproc: int,
        nodes: Nodes,
        *,
        fork: bool,
        max_restarts: int = 0,
    ) -> None:
        # Elastic's own count of restarts never runs out: `_monitor_workers` raises when ours does.
        spec = WorkerSpec("rank", nproc, nodes.handler, None, function, args, sys.maxsize, 0.01)
        super().__init__(spec, exit_barrier_timeout=60)
        self._call, self._nodes, self._fork = pickle.dumps((function, args)), nodes, fork
        self.restarts_left = max_restarts
        # A node that leaves costs no restart. The bound is for a network that fails over and over.
        self._losses_left = nodes.most * (max_restarts + 1) if nodes.least < nodes.most else 0
        self._starts = 0
        self._ranks: list[Rank] = []
        self._round = contextlib.ExitStack()
        self._signals: list[int] | None = None

    def results(self) -> list[Any]:
        """Run the ranks and return their results. Raise the first failure once no restart is left."""
        return list(self.run().return_values.values())

    def passing_on_signals(self) -> contextlib.AbstractContextManager[None]:
        """Ask the ranks to save and stop on a signal, and wait for them however long that takes."""
        requests = StopRequests()
        self._signals = requests.signals

        def on_signal(number: int, _: object) -> None:
            requests.on_signal(number)
            if not self._ranks:
                raise Stopped
            if number == signal.SIGINT:
                os.write(2, b"\nSaving, then stopping. A second Ctrl-C stops at once.\n")
            for rank in self._ranks if len(requests.signals) == 1 else ():
                rank.send(signal.SIGUSR1 if number == signal.SIGINT else number)

        return handling_stop_signals(on_signal)

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        group, store = worker_group, worker_group.store
        assert store is not None
        folder = Path(self._round.enter_context(tempfile.TemporaryDirectory(prefix="meshwright-")))
        if group.group_rank == 0:  # Ranks meet under this number, so every node takes the first one's.
            store.set("starts", str(self._starts))
        self._starts += 1
        shared = {
            "WORLD_SIZE": group.workers[0].world_size,
            "LOCAL_WORLD_SIZE": len(group.workers),
            "GROUP_RANK": group.group_rank,
            "MASTER_ADDR": group.master_addr,
            "MASTER_PORT": group.master_port,
            "TORCHELASTIC_RESTART_COUNT": store.get("starts").decode(),
            "TORCHELASTIC_USE_AGENT_STORE": self._nodes.handler.use_agent_store,
        }
        ranks = []
        for worker in group.workers:
            place = {**shared, "RANK": worker.global_rank, "LOCAL_RANK": worker.local_rank}
            env = {**self._nodes.env, **os.environ, **{key: str(value) for key, value in place.items()}}
            ranks.append(start_rank(self._call, worker.global_rank, env, folder, fork=self._fork))
            self._round.callback(ranks[-1].kill)
        self._ranks = ranks
        return {index: rank.process.pid for index, rank in enumerate(ranks)}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        self._wait(0.5)
        running = self._running()  # Before `_failures`, since a rank may fail between the two calls.
        if not self._failures():
            if running:
                return RunResult(WorkerState.HEALTHY)
            return RunResult(WorkerState.SUCCEEDED, {rank.number: rank.result() for rank in self._ranks})
        failure = self._first_failure()
        died_of = {-(rank.process.exitcode or 0) for rank in self._ranks}
        if self._signals is not None and (
            died_of & set(STOP_SIGNALS) or (self._signals and failure.kind == "peer")
        ):
            raise Stopped
        if failure.kind == "input" or self._signals:
            raise failure.error
        if failure.may_be_node and self._losses_left:
            self._losses_left -= 1
            logger.warning(
                "%s\nContinuing from the last checkpoint on the nodes that are left.", failure.message
            )
        elif self.restarts_left:
            self.restarts_left -= 1
            logger.warning(
                "%s\nRestarting from the last checkpoint (%d restarts left).",
                failure.message,
                self.restarts_left,
            )
        else:
            raise failure.error
        return RunResult(WorkerState.FAILED)

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        self._shutdown()
        if self._signals:
            raise Stopped

    def _shutdown(self, death_sig: signal.Signals = signal.SIGKILL, timeout: int = 30) -> None:
        self._round.close()
        for rank in self._ranks:
            rank.process.join(timeout)
        self._ranks = []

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
            patience = _CAUSE_SEC if first.kind == "peer" else _FINISH_LOGS_SEC
            if not running or time.monotonic() - began > patience:
                return first
            self._wait(0.1)
