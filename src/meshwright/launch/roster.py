"""What a launcher knows of the others. Threads keep it current, so a silent board cannot hold it up."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from meshwright.guards.failures import Failure
from meshwright.launch.boards import Board
from meshwright.launch.group import Attempt

BEAT_SEC = 0.5


@dataclass(frozen=True)
class Ending:
    """How a node's ranks ended an attempt."""

    status: int | None = None
    """0 or 75, or None after a `failure`."""
    failure: Failure | None = None
    regroups: bool = False
    """Whether the node stopped them because a node joins, or it leaves itself."""
    stops_job: bool = False


@dataclass(frozen=True)
class Notice:
    id: str
    host: str
    state: Literal["preparing", "ready", "running", "ended", "gone"] = "preparing"
    card: dict[str, Any] | None = None
    """What must be equal on all nodes."""
    attempt: Attempt | None = None
    """The last that the node took part in."""
    ending: Ending | None = None
    result: Ending | None = None
    """Once the node is gone: how the whole job ended, or the input that it could not start with."""
    beat: int = 0
    format_version: Literal[1] = 1


@dataclass
class _Peer:
    notice: Notice
    has_beaten: bool = False
    """A notice that never changes is left from an earlier job."""
    silence: float = 0
    is_at_home: bool = False
    """Whether its notice was found in the run's folder or store."""
    missed_at_home: float = 0


_NOTICE = TypeAdapter(Notice)


class Roster:
    """Silence counts only while this node itself reaches a board, so an outage makes nobody seem lost."""

    def __init__(self, mine: Notice, home: Board, endpoint: Board | None) -> None:
        self.mine, self.fault = mine, ""
        """`fault` is the last error of a board."""
        self._boards = {True: home, False: endpoint} if endpoint else {True: home}
        self._peers: dict[str, _Peer] = {}
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._heard, self._posted, self.listened = time.monotonic(), -1, 0.0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        for is_home, board in self._boards.items():
            threading.Thread(target=self._listen, args=(board, is_home), name="roster", daemon=True).start()
        try:
            yield
        finally:
            self._stopped.set()

    def post(self, **changes: Any) -> None:
        with self._lock:
            self.mine = replace(self.mine, **changes, beat=self.mine.beat + 1)

    def linger(self, seconds: float) -> None:
        """Wait until the last notice is posted, and the others have read it from this endpoint."""
        beat, deadline = self.mine.beat, time.monotonic() + seconds
        while self._posted < beat and time.monotonic() < deadline:
            time.sleep(0.02)
        if len(self._boards) > 1:
            time.sleep(min(2 * BEAT_SEC, seconds))

    def all(self) -> list[Notice]:
        return [peer.notice for peer in list(self._peers.values())]

    def heard_from(self, seconds: float) -> list[Notice]:
        """The nodes whose notice has changed within so long."""
        return [
            peer.notice for peer in list(self._peers.values()) if peer.has_beaten and peer.silence < seconds
        ]

    def silence(self, node: str) -> float:
        return self._peers[node].silence if node in self._peers else self.listened

    def missing_at_home(self, node: str) -> float | None:
        """For how long this node has looked in vain for another in the run's home. None once it was there."""
        return None if self._peers[node].is_at_home else self._peers[node].missed_at_home

    def _listen(self, board: Board, is_home: bool) -> None:
        last = time.monotonic()
        while not self._stopped.is_set():
            if not is_home or self._needs_home():
                self.post()
                try:
                    found = board(asdict(posted := self.mine))
                except Exception as error:  # A board may be any client's.
                    self.fault = f"{type(error).__name__}: {error}"
                else:
                    self._merge(found, is_home, min(time.monotonic() - last, 4 * BEAT_SEC))
                    self._posted = posted.beat if is_home else self._posted
            last = time.monotonic()
            self._stopped.wait(BEAT_SEC * max(1, len(self._peers) / 32))

    def _needs_home(self) -> bool:
        """While a job runs undisturbed, its endpoint is enough."""
        mine, patience = self.mine, 6 * BEAT_SEC * max(1, len(self._peers) / 32)
        if len(self._boards) == 1 or mine.state != "running" or mine.attempt is None:
            return True
        present = {notice.id for notice in self.heard_from(patience)} | {mine.id}
        is_heard = time.monotonic() - self._heard < patience
        return not (is_heard and present == set(mine.attempt.nodes))

    def _merge(self, found: list[Any], is_home: bool, waited: float) -> None:
        with self._lock:
            passed, self._heard = min(time.monotonic() - self._heard, 4 * BEAT_SEC), time.monotonic()
            self.listened += passed
            for peer in self._peers.values():
                peer.silence += passed
                peer.missed_at_home += waited * is_home
            for values in found:
                with contextlib.suppress(ValidationError):
                    if (notice := _NOTICE.validate_python(values)).id != self.mine.id:
                        peer = self._peers.setdefault(notice.id, _Peer(notice))
                        peer.is_at_home |= is_home
                        if notice.beat > peer.notice.beat:
                            peer.notice, peer.has_beaten, peer.silence = notice, True, 0
