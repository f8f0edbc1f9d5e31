"""One launcher among several: it meets the others, runs an attempt with them, and decides what comes next.

No launcher is special. Each posts a notice, and decides from the notices of all. The first of those that are
ready proposes the next attempt. If two propose at once, each attempt misses a node, and they meet again.
"""

import logging
import re
import signal
import time
import uuid
from collections.abc import Callable
from typing import Any

from meshwright.errors import InputError, RunError
from meshwright.guards.failures import Failure
from meshwright.launch import roster as rosters
from meshwright.launch.group import CAUSE_SEC, PREEMPTED, Attempt, Group, Stopped, serve_store
from meshwright.launch.local import RESTARTING
from meshwright.launch.roster import Ending, Notice, Roster
from meshwright.runtime.agreement import differences

logger = logging.getLogger(__name__)
JOIN_SEC = 900
"""How long a node waits for the minimum number of nodes."""
LAST_CALL_SEC = 10
"""How long the first nodes then wait for more to join."""
LOST_SEC = 10.0
"""The silence after which a node is not waited for."""
FROZEN_SEC = 60.0
"""The silence after which an elastic job ends ranks that seem to run."""
_HEALTHY_SEC = 600  # An attempt that lasted so long shows that the network does not fail over and over.


def parse_nnodes(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,7})(?::([0-9]{1,7}))?", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise InputError(f"--nnodes {text!r} must be a number of nodes, or MIN:MAX with 1 <= MIN <= MAX.")
    return int(match[1]), int(match[2] or match[1])


class Node:
    def __init__(
        self,
        group: Group,
        roster: Roster,
        nodes: tuple[int, int],
        max_restarts: int,
        address: str,
        where: str,
        fits: Callable[[int], bool],
    ) -> None:
        """`where` names the meeting place in messages. `fits` says whether the layout fits so many nodes."""
        self._fits = fits
        self._group, self._roster, self._address, self._where = group, roster, address, where
        self._least, self._most = nodes
        self._restarts = max_restarts
        # A node that leaves costs no restart. The bound is for a network that fails over and over.
        self._most_losses = self._losses = self._most * (max_restarts + 1) if self._least < self._most else 0
        self._job: str | None = None
        self._store: Any = None
        self._said: set[str] = set()

    def run(self, make_card: Callable[[], dict[str, Any]]) -> int:
        """Take part in the job until it ends, and return the exit status."""
        result = None
        with self._roster.listening():
            try:
                self._roster.post(card=make_card(), state="ready")
                self._group.is_interruptible = False
                while result is None:
                    met = self._meet()
                    result = met if isinstance(met, Ending) else self._attempt(met)
            except InputError as error:
                result = Ending(failure=Failure.of(error, 0))
            finally:
                self._roster.post(state="gone", result=result)
                self._roster.linger(5)
        if result.failure is not None:
            raise result.failure.error
        return result.status or 0

    def _usable(self, nodes: int) -> int:
        return next(filter(self._fits, range(min(nodes, self._most), self._least, -1)), self._least)

    def _peers(self) -> list[Notice]:
        return [peer for peer in self._roster.heard_from(LOST_SEC) if peer.state != "gone"]

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.warning("%s", text)

    def _objection(self, peer: Notice) -> str | None:
        """Why this node cannot train with another, if it knows a reason."""
        mine = self._roster.mine
        if (self._roster.missing_at_home(peer.id) or 0) > LOST_SEC:
            return (
                f"The nodes on {peer.host} and {mine.host} do not see each other's files. They must share "
                "run.dir, or else a store as checkpoint.dir."
            )
        first, second = (
            (peer, mine) if peer.attempt or (not mine.attempt and peer.id < mine.id) else (mine, peer)
        )
        return (
            differences(
                f"The node on {second.host}", second.card or {}, f"the one on {first.host}", first.card or {}
            )
            if peer.card
            else None
        )

    def _fitting(self) -> list[Notice]:
        """The other nodes that this one can train with."""
        known = [p for p in self._peers() if p.card and self._roster.missing_at_home(p.id) is None]
        return [peer for peer in known if not self._objection(peer)]

    def _meet(self) -> Attempt | Ending:
        """Wait for an attempt that has this node. If the job ends without it, return how."""
        roster, deadline, enough_since = self._roster, time.monotonic() + JOIN_SEC, None
        roster.post(state="ready")
        while True:
            mine, peers = roster.mine, self._peers()
            if self._group.signals:
                raise Stopped
            for peer in roster.all():
                if peer.result and peer.attempt and peer.attempt.job == self._job:
                    self._say("The job has ended without this node.")
                    return peer.result
            self._turn_away(peers)
            busy = [peer.attempt for peer in peers if peer.attempt and peer.state in ("running", "ended")]
            for attempt in busy:
                self._job = attempt.job
                if mine.id in attempt.nodes and attempt != mine.attempt and attempt.number > _number(mine):
                    return attempt
                if mine.id not in attempt.nodes and self._usable(len(peers) + 1) <= len(attempt.nodes):
                    self._say(f"The job has its {len(attempt.nodes)} nodes. This one waits as a spare.")
            ready = sorted(
                [mine, *(p for p in self._fitting() if p.state == "ready")], key=lambda n: (-_number(n), n.id)
            )
            now = time.monotonic()
            if busy or any(peer.state == "preparing" for peer in peers):
                deadline = now + JOIN_SEC
            enough_since = None if busy or len(ready) < self._least else enough_since or now
            is_whole = len(ready) >= self._most or (ready[0].attempt and len(ready) > len(peers))
            patience = 3 * rosters.BEAT_SEC if is_whole else LAST_CALL_SEC
            if enough_since and ready[0] is mine and now - enough_since >= patience and roster.listened:
                return self._propose(ready[: self._usable(len(ready))])
            if now > deadline:
                fault = f" The last error was {roster.fault}." if roster.fault else ""
                raise RunError(
                    f"Fewer than {self._least} nodes met at {self._where} within {JOIN_SEC} s.{fault}"
                )
            if not busy and len(ready) < self._least and now > deadline - JOIN_SEC + LAST_CALL_SEC:
                self._say(
                    f"Waiting at {self._where} for {self._least} nodes, of which {len(ready)} are here."
                )
            time.sleep(0.05)

    def _turn_away(self, peers: list[Notice]) -> None:
        """Before the job's first attempt, one node's bad input ends all. Later it ends only that node."""
        if self._roster.mine.attempt:
            return
        judges = [peer for peer in peers if peer.attempt]
        if not judges and self._roster.listened < 5 * rosters.BEAT_SEC:  # A running job may not be heard yet.
            return
        for objection in filter(None, map(self._objection, judges or peers)):
            raise InputError(objection)
        for peer in () if judges else self._roster.heard_from(LOST_SEC):
            if peer.result and peer.result.failure and not peer.attempt:
                raise InputError(f"On {peer.host}: {peer.result.failure.message}")

    def _propose(self, nodes: list[Notice]) -> Attempt:
        self._store, earlier = serve_store(self._address), nodes[0].attempt
        job = earlier.job if earlier else self._job or uuid.uuid4().hex
        number = max(
            (_number(n) for n in (*nodes, *self._roster.all()) if n.attempt and n.attempt.job == job),
            default=-1,
        )
        return Attempt(job, number + 1, [node.id for node in nodes], self._address, self._store.port)

    def _attempt(self, attempt: Attempt) -> Ending | None:
        """Run the ranks. Return how the job ends, or None if it goes on."""
        self._job, began = attempt.job, time.monotonic()
        self._roster.post(state="running", attempt=attempt, ending=None)
        with self._group.running(attempt, attempt.nodes.index(self._roster.mine.id)):
            mine = self._watch(attempt)
        self._roster.post(state="ended", ending=mine)
        if self._group.signals and mine.regroups and mine.status == PREEMPTED:
            raise Stopped
        if self._group.signals:
            return mine
        self._losses = self._most_losses if time.monotonic() - began > _HEALTHY_SEC else self._losses
        return self._decide(attempt, mine, self._others_endings(attempt))

    def _watch(self, attempt: Attempt) -> Ending:
        group, is_joined, failed_at = self._group, False, None
        while (outcome := group.wait(0.1)) is None:
            silence = LOST_SEC if group.signals else FROZEN_SEC if self._most_losses else float("inf")
            if outcome := self._missing(attempt, silence):
                break
            if any(ending.failure for ending in self._endings(attempt).values()):
                failed_at = failed_at or time.monotonic()
                if time.monotonic() - failed_at > CAUSE_SEC:
                    outcome = Failure("peer", "The ranks of another node have failed.", time.time(), True)
                    break
            waiting = [
                peer for peer in self._fitting() if peer.state == "ready" and peer.id not in attempt.nodes
            ]
            can_grow = self._usable(len(attempt.nodes) + len(waiting)) > len(attempt.nodes)
            if can_grow and not (is_joined or group.signals):
                logger.warning("A node on %s joins, so the job saves and continues with it.", waiting[0].host)
                group.send(signal.SIGUSR1)
                is_joined = True
        leaves = group.signals[:1] == [signal.SIGTERM]
        flags = {"regroups": is_joined or leaves, "stops_job": bool(group.signals) and not leaves}
        if not isinstance(outcome, Failure):
            return Ending(max(outcome), None, **flags)
        return (
            Ending(PREEMPTED, None, **flags) if group.was_stopped(outcome) else Ending(None, outcome, **flags)
        )

    def _endings(self, attempt: Attempt) -> dict[str, Ending]:
        return {
            peer.id: peer.ending for peer in self._roster.all() if peer.attempt == attempt and peer.ending
        }

    def _is_out(self, peer: Notice, attempt: Attempt, silence: float) -> bool:
        has_moved_on = peer.attempt not in (None, attempt) and _number(peer) >= attempt.number
        return has_moved_on or peer.state == "gone" or self._roster.silence(peer.id) > silence

    def _missing(self, attempt: Attempt, silence: float) -> Failure | None:
        endings = self._endings(attempt)
        for peer in self._roster.all():
            if peer.id in attempt.nodes and peer.id not in endings and self._is_out(peer, attempt, silence):
                return Failure("peer", f"The node on {peer.host} is silent, or has left.", time.time(), True)
        return None

    def _others_endings(self, attempt: Attempt) -> list[Ending]:
        """Wait until each other node has said how it ended, or is lost."""
        deadline = time.monotonic() + JOIN_SEC
        while time.monotonic() < deadline and not self._group.signals:
            endings, others = self._endings(attempt), [p for p in self._roster.all() if p.id in attempt.nodes]
            if all(peer.id in endings or self._is_out(peer, attempt, LOST_SEC) for peer in others):
                break
            time.sleep(0.05)
        return list(self._endings(attempt).values())

    def _decide(self, attempt: Attempt, mine: Ending, others: list[Ending]) -> Ending | None:
        endings = [mine, *others]
        failures = sorted((e.failure for e in endings if e.failure), key=lambda f: (f.kind == "peer", f.time))
        cause = failures[0] if failures and failures[0].kind != "peer" else None
        if any(
            p.attempt and p.attempt.job == attempt.job and _number(p) > attempt.number
            for p in self._roster.all()
        ):
            logger.warning("The job has gone on without this node, which now waits to join it again.")
            return None
        if cause is None and mine.status == 0:
            return mine
        if cause is None and any(ending.status == PREEMPTED for ending in endings):
            goes_on = any(e.regroups for e in endings) and not any(e.stops_job for e in endings)
            time.sleep(2 * rosters.BEAT_SEC)  # A node that leaves posts that after its ending.
            if not (goes_on and len(self._fitting()) + 1 >= self._least):
                return Ending(PREEMPTED)
            logger.warning("Continuing from that checkpoint on the nodes that are here now.")
            return None
        failure = cause or mine.failure or failures[0]
        if failure.may_be_node and self._losses:
            self._losses -= 1
            logger.warning(
                "%s\nContinuing from the last checkpoint on the nodes that are left.", failure.message
            )
        elif self._restarts and failure.kind != "input":
            self._restarts -= 1
            logger.warning(RESTARTING, failure.message, self._restarts)
        else:
            return Ending(failure=failure)
        return None


def _number(notice: Notice) -> int:
    return notice.attempt.number if notice.attempt else -1
