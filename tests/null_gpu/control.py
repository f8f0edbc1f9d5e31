"""What a test can ask of the null GPU in its own process."""

import contextlib
import ctypes
import functools
import os

IS_LOADED = "NULL_GPU_MAIL" in os.environ
library = functools.cache(lambda: ctypes.CDLL("libcuda.so.1"))


def blocking_reads():
    """How often the host has waited for the device so far."""
    return library().null_reads()


def devices_in_use():
    """The devices on which this process has made a context, which costs memory on a real one."""
    return [device for device in range(8) if library().null_contexts() >> device & 1]


def stall(peer_is_dead=False):
    """From now on the streams never finish, as if a peer had stopped. Launches and collectives still return
    at once, and the host blocks at its next read. With `peer_is_dead`, NCCL also reports an error."""
    library().null_stall(2 if peer_is_dead else 1)


def fail_an_assert():
    """As `stall`, and a query of an event reports a device-side assert. NCCL's watchdog makes those."""
    library().null_stall(3)


@contextlib.contextmanager
def tracing(path):
    """Write every launch, collective, event and wait to `path`, for `traces.read_trace`."""
    library().null_trace(os.fsencode(path))
    try:
        yield
    finally:
        library().null_trace(None)


def note(text):
    """Put a line in the trace, which names what follows in the report of a deadlock."""
    library().null_note(text.encode())


@contextlib.contextmanager
def rehearsing():
    """CUDA code runs for its checks, allocations and launches, and leaves device memory as it is."""
    library().null_rehearse(True)
    try:
        yield
    finally:
        library().null_rehearse(False)
