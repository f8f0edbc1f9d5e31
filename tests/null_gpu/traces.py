"""Reading the null GPU's trace of one rank: its launches, and what was queued beside each collective."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

_PRODUCT_KERNEL = re.compile(r"GemmUniversal|flash_(fwd|bwd)_(kernel|dq_dk_dv)")


@dataclass
class Collective:
    """What NCCL runs as one kernel: a collective, or a group of sends and receives."""

    stream: str
    note: str
    calls: list = field(default_factory=list)
    flops_beside: float = 0.0
    """Of the products that were queued on the default stream before that stream waited for this."""

    @property
    def bytes(self):
        """What this rank sends to the others."""
        return sum(call.bytes_sent for call in self.calls)


@dataclass(frozen=True)
class Call:
    kind: str
    communicator: str
    rank: int
    size: int
    bytes: int
    peer: int

    @property
    def bytes_sent(self):
        if self.kind in ("send", "receive"):
            return self.bytes if self.kind == "send" and self.peer != self.rank else 0
        return self.bytes * (self.size - 1) * (2 / self.size if self.kind == "all_reduce" else 1)


def read_trace(path):
    """The host's calls in order, as (kind, arguments). A `collective`'s argument is a `Collective`."""
    entries, note, depth, collective = [], "", 0, None
    for kind, *words in map(str.split, Path(path).read_text().splitlines()):
        if kind == "note":
            note = " ".join(words)
        elif kind in ("group_start", "group_end"):
            depth += 1 if kind == "group_start" else -1
        elif kind == "nccl":
            collective = collective or Collective(words[0], note)
            collective.calls.append(Call(*words[1:3], *map(int, words[3:])))
        else:
            entries.append((kind, words))
        if collective and not depth:
            entries.append(("collective", collective))
            collective = None
    return entries


def kernel_names(entries):
    """One for each launch. Copies and NCCL's kernels are not counted."""
    return [words[2] for kind, words in entries if kind == "kernel"]


def collectives(entries):
    """The trace's collectives, with `flops_beside`. A product of unknown size counts as infinite."""
    found, running, after_stream, after_event = [], [], defaultdict(list), {}
    for kind, what in entries:
        awaited = []
        if kind == "collective":
            found.append(what)
            if what.stream != "0":
                running.append(what)
                after_stream[what.stream].append(what)
        elif kind == "record":
            after_event[what[1]] = list(after_stream[what[0]])
        elif kind == "wait" and what[0] != "0":
            after_stream[what[0]] += after_event.get(what[1], [])
        elif kind in ("wait", "sync_event"):
            awaited = after_event.get(what[-1], [])
        elif kind in ("sync_stream", "sync_device"):
            awaited = after_stream[what[0]] if what else running
        elif kind == "kernel" and what[0] == "0":
            for collective in running:
                collective.flops_beside += float("inf" if _PRODUCT_KERNEL.search(what[2]) else what[1])
        if awaited:
            done = set(map(id, awaited))
            running = [collective for collective in running if id(collective) not in done]
            for waiting in after_stream.values():
                waiting[:] = {id(c): c for c in waiting if id(c) not in done}.values()
    return found


def overlapped_share(chosen, least_flops):
    """The share of these collectives' bytes that have at least so much of a product queued beside them."""
    total = sum(collective.bytes for collective in chosen)
    return sum(c.bytes for c in chosen if c.flops_beside >= least_flops) / total if total else None
