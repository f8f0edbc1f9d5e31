"""The requests to save and stop that reach a process: signals and Slurm's time limit. No torch."""

import logging
import math
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from meshwright.config.slurm import slurm_seconds

logger = logging.getLogger(__name__)
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
EXITS_AFTER_TRAINING = ContextVar("EXITS_AFTER_TRAINING", default=False)
"""Set by the launcher. A repeated signal must then not kill a rank between its save and its exit."""


@contextmanager
def handling_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Send the stop signals to `handler` during the block. Only the main thread may call this."""
    with ExitStack() as handlers:
        for number in STOP_SIGNALS:
            previous = signal.signal(number, handler)
            if EXITS_AFTER_TRAINING.get() and number != signal.SIGINT:
                previous = signal.SIG_IGN
            handlers.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)
        yield


@contextmanager
def blocking(numbers: Iterable[int]) -> Iterator[None]:
    """Block signals in this thread, and in the threads and processes that it starts during the block."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class StopRequests:
    def __init__(self) -> None:
        self.signals: list[int] = []
        self._deadline = math.inf
        self._announced = False

    def on_signal(self, number: int, _: object = None) -> None:
        """Note a signal. A second Ctrl-C stops at once."""
        if number == signal.SIGINT and number in self.signals:
            raise KeyboardInterrupt
        self.signals.append(number)

    def watch_slurm(self, margin_sec: float) -> None:
        """Under Slurm, also ask for a stop this long before the job's time limit."""
        if "SLURM_JOB_ID" in os.environ:
            self._deadline = _slurm_time_left() + time.monotonic() - margin_sec

    def any(self) -> bool:
        """Whether a stop has been requested. The first time that it has, the log says why."""
        if self.signals or signal.SIGUSR1 in signal.sigpending():
            cause = f"Got {signal.Signals(self.signals[0] if self.signals else signal.SIGUSR1).name}"
        elif time.monotonic() >= self._deadline:
            cause = "Slurm's time limit is near"
        else:
            return False
        if not self._announced:
            hint = " A second Ctrl-C stops at once." if signal.SIGINT in self.signals else ""
            logger.warning("%s: saving after this step, then stopping.%s", cause, hint)
            self._announced = True
        return True


def _slurm_time_left() -> float:
    job, nodes = os.environ["SLURM_JOB_ID"], os.environ.get("SLURM_JOB_NODELIST", "?")
    logger.info("Slurm job %s on %s, restart %s.", job, nodes, os.environ.get("SLURM_RESTART_COUNT", 0))
    if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal():  # Slurm 23.02 and later.
        return int(end) - time.time()
    command = ["squeue", "--noheader", f"--jobs={job}", "--format=%L"]
    try:
        left = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        logger.warning("squeue does not give the job's time limit: only a signal will stop it in time.")
        return math.inf
    seconds = slurm_seconds(left.strip())
    return math.inf if seconds is None else seconds
