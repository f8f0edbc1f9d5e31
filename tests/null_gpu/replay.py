"""Replays all ranks' traces under NCCL's blocking rules, to find deadlocks that the null GPU itself survives.

- A stream runs in order, and a wait holds it until the event's stream has come that far.
- A collective ends once it heads a stream on every member. A send needs its receive: nothing is buffered.
- Making a communicator blocks the host until all members come. So does the first message to each peer.
- A synchronisation blocks the host.
- A device runs NCCL's kernels in the order of their launch, as NCCL's guide says to assume.
"""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass


@dataclass(frozen=True)
class Meeting:
    key: tuple
    members: int
    what: tuple = ()
    """What all members must agree on."""


@dataclass(eq=False)
class Work:
    """An entry of a stream."""

    after: "Work | None" = None
    meetings: tuple = ()
    note: str = ""
    is_done: bool = False


class Mismatch(Exception):
    pass


def find_deadlock(traces):
    """A description of what is stuck, or None. `traces` holds `read_trace` of each rank."""
    board = _Board()
    ranks = [_Rank(number, trace, board) for number, trace in enumerate(traces)]
    try:
        while True:
            before = board.moves
            for rank in ranks:
                rank.advance()
            if board.moves == before:
                return "\n".join(line for rank in ranks for line in rank.stuck()) or None
    except Mismatch as mismatch:
        return str(mismatch)


class _Board:
    """Who has come to which meeting."""

    def __init__(self):
        self.moves, self._present, self._agreed = 0, defaultdict(set), {}

    def meet(self, rank, meetings):
        for meeting in meetings:
            if (first := self._agreed.setdefault(meeting.key, meeting.what)) != meeting.what:
                raise Mismatch(f"Rank {rank} brings {meeting.what} to {meeting.key}, and another {first}.")
            self.moves += rank not in self._present[meeting.key]
            self._present[meeting.key].add(rank)
        return all(len(self._present[meeting.key]) == meeting.members for meeting in meetings)


class _Rank:
    def __init__(self, number, trace, board):
        self._number, self._board = number, board
        self._streams, self._blocked_in = defaultdict(deque), None
        self._host = self._run_host(trace)

    def advance(self):
        self._blocked_in = next(self._host, None)
        for queue in self._streams.values():
            while queue and _is_done(queue[0].after) and self._board.meet(self._number, queue[0].meetings):
                queue.popleft().is_done = True
                self._board.moves += 1

    def stuck(self):
        if self._blocked_in:
            yield f"Rank {self._number}'s host waits in {self._blocked_in}."
        for work in (queue[0] for queue in self._streams.values() if queue and queue[0].meetings):
            yield f"Rank {self._number}'s device waits in {work.meetings[0]}. {work.note}"

    def _run_host(self, trace):
        """Yields what the host is blocked in, whenever it is."""
        events, counts, previous = {}, Counter(), None
        for kind, what in trace:
            self._board.moves += 1
            if kind == "record":
                events[what[1]] = Work()
                self._streams[what[0]].append(events[what[1]])
            elif kind == "wait":
                self._streams[what[0]].append(Work(events.get(what[1])))
            elif kind == "join":
                while not self._board.meet(self._number, [Meeting((what[0],), int(what[1]))]):
                    yield f"making the communicator {what[0]}"
            elif kind == "collective":
                connections, meetings = _meetings(what, counts)
                while not self._board.meet(self._number, connections):
                    yield f"its first message to a peer. {what.note}"
                previous = Work(previous, meetings, what.note)
                self._streams[what.stream].append(previous)
            while (
                (kind == "sync_stream" and self._streams[what[0]])
                or (kind == "sync_device" and any(self._streams.values()))
                or (kind == "sync_event" and not _is_done(events.get(what[0])))
            ):
                yield kind


def _is_done(work):
    return work is None or work.is_done


def _meetings(collective, counts):
    """Those that connect new pairs of ranks, and those of the collective itself."""
    connections, meetings = [], []
    for call in collective.calls:
        pair = {"send": (call.rank, call.peer), "receive": (call.peer, call.rank)}.get(call.kind, ())
        link = (call.communicator, *pair)
        if pair and call.peer == call.rank:
            continue
        if pair and not counts[link]:
            connections.append(Meeting(link, 2))
        counts[link] += 1
        what = ("message" if pair else call.kind, call.bytes)
        meetings.append(Meeting((*link, counts[link]), 2 if pair else call.size, what))
    return connections, tuple(meetings)
