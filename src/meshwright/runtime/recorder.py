"""What torch has recorded of this rank's collectives. Any thread may ask, also while the device is stuck.

A collective of NCCL returns once it is queued, so a rank's stack does not show that it waits for others.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from meshwright.runtime import private
from meshwright.runtime.disk import write_atomically

DUMP_SIGNAL = "exception_dump"
"""The key in the store by which a rank's NCCL tells all ranks to write their records and, later, to abort."""
_PREFIX_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")


def uses_nccl() -> bool:
    return bool(_nccl_backends())


def count_queued() -> int:
    """How many collectives this rank has queued, in all its groups."""
    total = 0
    for group in private.process_groups():
        with suppress(RuntimeError):
            total += private.collectives_queued(group)
    return total


def has_unfinished(backend: Literal["nccl", "gloo"]) -> bool:
    """Whether a collective is queued and has not finished. False if the flight recorder is turned off."""
    if backend == "nccl" and not uses_nccl():
        return False
    groups = json.loads(private.flight_status(backend)).get("pg_status") or {}
    return any(
        group["last_enqueued_collective"] != group["last_completed_collective"] for group in groups.values()
    )


def nccl_error() -> Literal["timeout", "connection"] | None:
    """What NCCL's own watchdog has found. It raises nothing, and aborts the process a minute later."""
    errors = {backend.get_error().name for backend in _nccl_backends()} - {"SUCCESS"}
    return None if not errors else "timeout" if "TIMEOUT" in errors else "connection"


@contextmanager
def dumping_to(prefix: Path) -> Iterator[str]:
    """Yield the prefix of NCCL's record files: the one that the user has set, or else `prefix`."""
    if chosen := next(filter(None, map(os.environ.get, _PREFIX_VARIABLES)), None):
        yield chosen
        return
    os.environ[_PREFIX_VARIABLES[0]] = str(prefix)  # torch reads it when it first writes.
    try:
        yield str(prefix)
    finally:
        del os.environ[_PREFIX_VARIABLES[0]]


def is_recording() -> bool:
    """Whether the flight recorder is on. By default it keeps the last 2,000 collectives."""
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    return size != "0"


def dump(path: Path) -> None:
    """Write NCCL's record as NCCL itself does after a timeout. A failed write is passed over."""
    with suppress(OSError, RuntimeError):
        write_atomically(path, private.nccl_flight_record())


def _nccl_backends() -> list[Any]:
    return [backend for backend in map(private.nccl_backend, private.process_groups()) if backend is not None]
