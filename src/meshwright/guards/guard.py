"""Watching over a run from inside a rank: requests to stop, hangs, failures and skipped steps."""

import contextlib
import shutil
import signal
import threading
import traceback
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Self

from meshwright.config import Config
from meshwright.config.paths import expanded
from meshwright.errors import InputError, RunError
from meshwright.guards import failures
from meshwright.guards.signals import StopRequests, blocking, handling_stop_signals
from meshwright.guards.watchdog import SETUP, Watchdog, remove_boards
from meshwright.runtime import recorder
from meshwright.runtime.session import Runtime

MAX_SKIPPED_STEPS = 5


class Guard:
    """Entering a guard is a collective call. No other method communicates."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        self._config, self._runtime = config, runtime
        self._requests = StopRequests()
        self._skipped = 0
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> Self:
        runtime, in_main_thread = self._runtime, threading.current_thread() is threading.main_thread()
        if runtime.gloo_failure is not None:
            raise RunError(f"Saving needs gloo between all ranks. {runtime.gloo_failure}")
        with contextlib.ExitStack() as resources:
            if in_main_thread:
                resources.enter_context(handling_stop_signals(self._requests.on_signal))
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
                resources.enter_context(blocking({signal.SIGUSR1}))
            self._resources = resources.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        report = None
        self._watchdog.end_if_replaced()
        with self._resources:
            if isinstance(error, Exception) and not isinstance(error, InputError):
                report = self._explain(error)
                self._runtime.groups.broken = True
        if report is None or not self._runtime.is_distributed:  # Otherwise the others must read the report.
            shutil.rmtree(self._watchdog.board, ignore_errors=True)
        if report is not None and report is not error:
            raise report from error

    def obey(self, is_replaced: Callable[[], bool]) -> None:
        """From now on, end this rank as soon as another job has taken the run."""
        self._watchdog.is_replaced = is_replaced

    def end_if_replaced(self) -> None:
        self._watchdog.end_if_replaced()

    @property
    def stop_requested(self) -> bool:
        """Whether this rank wants the run to save and stop. The ranks must agree before they act on it."""
        return self._requests.any()

    def phase(self, step: int, name: str) -> None:
        """Note what this rank begins, for the report of a hang or a failure."""
        ends_setup = self._watchdog.phase == SETUP and name != SETUP
        if ends_setup and self._runtime.is_main_process:  # This job holds the run's lock by now.
            remove_boards(self._watchdog.board.parent, but=self._watchdog.board)
            self._requests.watch_slurm(self._config.slurm.margin_sec)
        self._watchdog.advance(step, name)

    def check_step(self, step: int, applied: bool) -> None:
        self._skipped = 0 if applied else self._skipped + 1
        if self._skipped >= MAX_SKIPPED_STEPS:
            raise RunError(
                f"The gradient was not finite in {self._skipped} steps in a row, up to step {step}. None of "
                "them was applied. Check the data that the log names, or lower optimizer.lr."
            )

    def _explain(self, error: Exception) -> Exception:
        """Return the error that the user should see, and write this rank's own traceback to its log."""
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
