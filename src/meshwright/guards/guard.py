"""What stops a run early: signals, Slurm's time limit, hangs, failures and gradients that are not finite."""

import contextlib
import logging
import math
import os
import shutil
import signal
import subprocess
import threading
import time
import traceback
import uuid
from pathlib import Path
from typing import Self

from meshwright.config import Config
from meshwright.config.paths import expanded
from meshwright.config.slurm import slurm_seconds
from meshwright.errors import InputError, RunError
from meshwright.guards import failures
from meshwright.guards.watchdog import SETUP, Watchdog, remove_boards
from meshwright.runtime import recorder
from meshwright.runtime.session import Runtime

logger = logging.getLogger(__name__)
MAX_SKIPPED_STEPS = 5


class Guard:
    """Watches over a run from inside one rank. Entering is collective; nothing else is."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        self._config, self._runtime = config, runtime
        self._signals: list[int] = []
        self._deadline = math.inf
        self._announced = False
        self._skipped = 0
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> Self:
        runtime, in_main_thread = self._runtime, threading.current_thread() is threading.main_thread()
        if runtime.gloo_failure is not None:
            raise RunError(f"Saving needs gloo between all ranks. {runtime.gloo_failure}")
        with contextlib.ExitStack() as resources:
            for number in failures.STOP_SIGNALS if in_main_thread else ():
                previous = signal.signal(number, self._on_signal)
                if failures.EXITS_AFTER_TRAINING.get() and number != signal.SIGINT:
                    previous = signal.SIG_IGN
                resources.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)
            token = runtime.all_gather_objects(uuid.uuid4().hex[:8])[0]
            board = expanded(self._config.run.dir).absolute() / "logs" / f".watch-{token}"
            dumps = None
            if recorder.uses_nccl() and recorder.is_recording():
                dumps = resources.enter_context(recorder.dumping_to(board.with_name(f"nccl-{token}-rank-")))
                failures.name_flight_record(Path(f"{dumps}{runtime.rank}"))
            self._watchdog = Watchdog(
                board, runtime.rank, runtime.world_size, runtime.layout.timeout_sec, dumps
            )
            self._watchdog.start()
            resources.callback(self._watchdog.stop)
            if in_main_thread:
                # Slurm warns a task's children too. They inherit this mask, and so live on;
                # the watchdog's thread, which is older than the mask, still takes the signal for us.
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
                resources.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            self._resources = resources.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        report = None
        with self._resources:
            if isinstance(error, Exception) and not isinstance(error, InputError):
                report = self._explain(error)
                self._runtime.groups.broken = True
        if report is None or not self._runtime.is_distributed:  # Or the other ranks still need it.
            shutil.rmtree(self._watchdog.board, ignore_errors=True)
        if report is not None and report is not error:
            raise report from error

    @property
    def stop_requested(self) -> bool:
        """Whether this rank wants the run to save and stop. The ranks must agree before they act on it."""
        if self._signals or signal.SIGUSR1 in signal.sigpending():
            cause = f"Got {signal.Signals(self._signals[0] if self._signals else signal.SIGUSR1).name}"
        elif time.monotonic() >= self._deadline:
            cause = "Slurm's time limit is near"
        else:
            return False
        if not self._announced:
            hint = " A second Ctrl-C stops at once." if signal.SIGINT in self._signals else ""
            logger.warning("%s: saving after this step, then stopping.%s", cause, hint)
            self._announced = True
        return True

    def phase(self, step: int, name: str) -> None:
        """Note what this rank begins, for the report of a hang or a failure."""
        if self._watchdog.phase == SETUP != name and self._runtime.is_main_process:
            remove_boards(self._watchdog.board.parent, but=self._watchdog.board)  # The folder is ours by now.
            if "SLURM_JOB_ID" in os.environ:
                self._deadline = _slurm_time_left() + time.monotonic() - self._config.slurm.margin_sec
        self._watchdog.advance(step, name)

    def check_step(self, step: int, applied: bool) -> None:
        self._skipped = 0 if applied else self._skipped + 1
        if self._skipped >= MAX_SKIPPED_STEPS:
            raise RunError(
                f"The gradient was not finite in {self._skipped} steps in a row, up to step {step}. None of "
                "them was applied. Check the data that the log names, or lower optimizer.lr."
            )

    def _on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self._signals:
            raise KeyboardInterrupt
        self._signals.append(number)

    def _explain(self, error: Exception) -> Exception:
        """The error that the user should see. Each rank's own traceback goes to its log."""
        watchdog, who = self._watchdog, f"Rank {self._runtime.rank}"
        where = watchdog.where()
        watchdog.record(f"{who} failed {where}:\n{''.join(traceback.format_exception(error))}")
        if failures.is_out_of_memory(error):
            detail = str(error).partition("\n")[0][:300]
            advice = failures.memory_advice(self._config)
            error = RunError(f"{who} ran out of memory {where}. {detail}\n{advice}")
        elif failures.is_timeout(error):
            error = failures.Hang(watchdog.describe_hang())
        elif failures.is_lost_peer(error):
            return watchdog.lost_peer()
        elif not isinstance(error, RunError):
            error.add_note(f"{who} was {where}.")
        summary = f"{who} failed {where}: {type(error).__name__}: {error}"
        watchdog.claim(str(error) if isinstance(error, RunError) else summary)
        return error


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
