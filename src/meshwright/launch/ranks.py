"""A rank as a process: how it starts, what it hands back, and why it cannot outlive its launcher."""

import contextlib
import fcntl
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from dataclasses import dataclass
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from meshwright.guards.failures import Failure, aborted_by_nccl
from meshwright.guards.signals import STOP_SIGNALS, blocking

_TORCH_MODULES = ["torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining"]
_PRELOAD = [*_TORCH_MODULES, "meshwright.train.trainer", __name__]


@dataclass(frozen=True)
class Rank:
    number: int
    process: BaseProcess
    lifeline: Connection
    """The rank is killed when this closes."""
    result_file: Path
    error_file: Path

    def result(self) -> Any:
        return pickle.loads(self.result_file.read_bytes())

    def failure(self) -> Failure | None:
        """Why the rank failed, or None if it is running or has returned."""
        if (status := self.process.exitcode) is None or (status == 0 and self.result_file.exists()):
            return None
        if reported := Failure.from_error_file(self.error_file):
            return reported
        # The rank's watchdog ends it before NCCL does, unless another thread holds the GIL.
        if status == -signal.SIGABRT and (aborted := aborted_by_nccl(self.error_file, self.number)):
            return aborted
        how = f"exited with status {status}" if status >= 0 else f"was killed by {_signal_name(-status)}"
        if status == -signal.SIGKILL:
            how += ". If nobody sent that, the host ran out of memory: try a lower train.micro_batch_size"
        return Failure(
            "run", f"Rank {self.number} {how}.", time=0
        )  # It sorts before the failures that it caused.

    def send(self, number: int) -> None:
        if self.process.pid and self.process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def kill(self) -> None:
        """End the rank and whatever it has started."""
        self.send(signal.SIGKILL)
        if self.process.pid:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.lifeline.close()


def start_rank(call: bytes, number: int, env: dict[str, str], folder: Path, *, fork: bool) -> Rank:
    """Run the pickled function and arguments in a new process. Accelerators do not survive a fork."""
    if fork:
        start_forkserver()
    context = multiprocessing.get_context("forkserver") if fork else multiprocessing.get_context("spawn")
    result_file, error_file = folder / f"{number}.result", folder / f"{number}.error"
    env = {**env, "TORCHELASTIC_ERROR_FILE": str(error_file)}
    watched, lifeline = context.Pipe(duplex=False)
    # A forkserver keeps the environment and the streams that it started with, so ours are passed along.
    with watched, Connection(os.dup(1)) as out, Connection(os.dup(2)) as err:
        arguments = (call, number, env, result_file, watched, {1: out, 2: err})
        process = context.Process(target=_main, args=arguments, name=f"rank-{number}")
        process.start()
    return Rank(number, process, lifeline, result_file, error_file)


def start_forkserver() -> None:
    """Start multiprocessing's helpers with the stop signals blocked, since Slurm signals them too."""
    multiprocessing.set_forkserver_preload(_PRELOAD)
    for ensure_running in (resource_tracker.ensure_running, forkserver.ensure_running):
        with blocking(STOP_SIGNALS):
            ensure_running()


def _main(
    call: bytes,
    number: int,
    env: dict[str, str],
    result_file: Path,
    lifeline: Connection,
    streams: dict[int, Connection],
) -> None:
    os.setpgid(0, 0)  # Ctrl-C goes to the launcher alone, and one signal ends a rank with its helpers.
    _die_with(lifeline)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # The terminal counts the new group as background.
    for stop in STOP_SIGNALS:  # Until training begins, there is nothing to save.
        signal.signal(stop, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    for descriptor, stream in streams.items():
        os.dup2(stream.fileno(), descriptor)
        stream.close()
    multiprocessing.set_start_method(None, force=True)  # Data workers start as they would under torchrun.
    os.environ.clear()
    os.environ.update(env)
    try:
        function, args = pickle.loads(call)
        result_file.write_bytes(pickle.dumps(function(*args)))
    except BaseException as error:
        below_main = error.__traceback__ and error.__traceback__.tb_next
        failure = Failure.of(error.with_traceback(below_main), number)
        if not failure.tell_launcher():
            print(failure.message, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # An orderly exit would wait for threads that wait for other ranks.


def _die_with(lifeline: Connection) -> None:
    def watch() -> None:
        lifeline.poll(None)
        os.killpg(0, signal.SIGKILL)

    if sys.platform == "linux":  # The kernel does the killing, which ends a stopped or wedged rank too.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def _signal_name(number: int) -> str:
    return next((member.name for member in signal.Signals if member == number), f"signal {number}")
