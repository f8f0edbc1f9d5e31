"""Saying in a few lines why a rank failed, and handing that to its launcher. No torch."""

import contextlib
import json
import os
import re
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from meshwright.config import Config
from meshwright.errors import InputError, RunError

NO_PROGRESS = "No progress"
"""How the report of a hang begins."""
_OUT_OF_MEMORY = re.compile(r"out of memory|DefaultCPUAllocator: (can't allocate|not enough) memory")
_TIMEOUT = re.compile(r"(?is)(gloo|nccl|collective).*(timed out|timeout)|timed out waiting \d+ms")
_LOST_PEER = re.compile(
    r"(?is)gloo.*(connection|read error|write error|broken pipe|socket)"
    r"|ncclRemoteError|NCCL.*remote process exited|ncclSystemError.*(connect|socket)"
)


class PeerLost(RunError):
    """This rank failed only because another did."""


class PeerRaised(PeerLost):
    """The other rank failed with an exception, so its node has not left the job."""


class Hang(RunError):
    """A rank stood still for too long, or its host has dropped off the network."""


@dataclass(frozen=True)
class Failure:
    kind: Literal["input", "run", "peer", "hang"]
    message: str
    time: float
    may_be_node: bool = False
    """Whether a node that has left the job could be the cause."""

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        if isinstance(error, InputError):
            return cls("input", str(error), time.time())
        if isinstance(error, Hang):
            return cls("hang", str(error), time.time(), may_be_node=True)
        message = str(error)
        if not isinstance(error, RunError):
            message = f"Rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
        if is_lost_peer(error):
            return cls("peer", message, time.time(), may_be_node=not isinstance(error, PeerRaised))
        return cls("run", message, time.time())

    @property
    def error(self) -> InputError | RunError:
        if self.kind == "input":
            return InputError(self.message)
        return PeerLost(self.message) if self.kind == "peer" else RunError(self.message)

    def tell_launcher(self) -> bool:
        """Write torch elastic's error file, which torchrun reads too. False if that is not possible."""
        extra = {"py_callstack": self.message, "timestamp": str(int(self.time)), "meshwright": vars(self)}
        with contextlib.suppress(KeyError, OSError):
            path = Path(os.environ["TORCHELASTIC_ERROR_FILE"])
            path.write_text(json.dumps({"message": {"message": self.message, "extraInfo": extra}}))
            return True
        return False

    @classmethod
    def from_error_file(cls, error_file: Path) -> "Failure | None":
        try:
            return cls(**json.loads(error_file.read_text())["message"]["extraInfo"]["meshwright"])
        except (OSError, ValueError, KeyError):
            return None


def name_flight_record(path: Path) -> None:
    """Tell the launcher where NCCL writes this rank's record before it aborts the process."""
    with contextlib.suppress(KeyError, OSError):
        note = Path(os.environ["TORCHELASTIC_ERROR_FILE"]).with_suffix(".nccl")
        note.write_text(json.dumps([str(path.absolute()), _written_at(path)]))


def aborted_by_nccl(error_file: Path, rank: int) -> Failure | None:
    """The failure of a rank that died of SIGABRT, if NCCL wrote its record first.

    NCCL does so after a collective has failed or timed out. It does not after a fault of the rank's own
    device, such as a device-side assert, although that ends in SIGABRT from the same thread.
    """
    try:
        path, before = json.loads(error_file.with_suffix(".nccl").read_text())
    except (OSError, ValueError):
        return None
    if _written_at(Path(path)) == before:
        return None
    message = f"NCCL aborted rank {rank} after a collective failed or timed out. Its flight record is {path}."
    return Failure("peer", message, time.time(), may_be_node=True)


def _written_at(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


def after_peer(report: str) -> PeerLost:
    """The error for this rank to raise once another rank has reported why the job ends."""
    return PeerLost(report) if report.startswith(NO_PROGRESS) else PeerRaised(report)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or _matches(error, _OUT_OF_MEMORY)


def is_timeout(error: BaseException) -> bool:
    return _matches(error, _TIMEOUT)


def is_lost_peer(error: BaseException) -> bool:
    network = type(error).__name__ == "DistNetworkError"
    return isinstance(error, PeerLost) or network or _matches(error, _LOST_PEER)


def _matches(error: BaseException | None, pattern: re.Pattern[str]) -> bool:
    """Search an error's message and its causes. torch has no types for these, and a pipeline wraps them."""
    while isinstance(error, RuntimeError) and not isinstance(error, RunError):
        if pattern.search(str(error)):
            return True
        error = error.__cause__
    return False


def memory_advice(config: Config) -> str:
    train, layout = config.train, config.distributed
    ways = {
        f"lower train.micro_batch_size from {train.micro_batch_size}": train.micro_batch_size > 1,
        f'set train.recompute="full" instead of "{train.recompute}"': train.recompute != "full",
        "set distributed.reshard_after_forward=true": layout.reshard_after_forward is False
        and layout.pp == 1,
        "shard the weights with distributed.dp_shard instead of dp_replicate": layout.dp_replicate != 1,
        "spread the job over more ranks: distributed.dp_shard, tp or pp for weights, cp for sequences": True,
    }
    lines = [f"  {way}" for way, applies in ways.items() if applies]
    return "\n".join(["These use less memory and give the same run:", *lines])
