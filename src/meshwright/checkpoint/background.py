"""Writing one checkpoint at a time in a thread, while training goes on."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Self

import torch.distributed as dist

from meshwright.runtime.session import Runtime

MEET_SEC = 5


class BackgroundWriter:
    """Owns the writing thread and its process group. Every rank makes the same calls in the same order."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.group: dist.ProcessGroup | None = None
        """The thread's own group of all ranks. Sharing the step's group would deadlock it."""
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None

    def __enter__(self) -> Self:
        if self.runtime.is_distributed:
            timeout = timedelta(seconds=self.runtime.layout.timeout_sec)
            self.group = dist.new_group(backend="gloo", timeout=timeout)
            dist.barrier(self.group)  # No rank may destroy the group while another is still connecting.
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error is None:
                self.wait()
            elif self._thread is not None and not isinstance(error, KeyboardInterrupt):
                self._thread.join()  # Its snapshot is from before the error.
        finally:
            if self.group is not None:
                dist.destroy_process_group(self.group)

    def start(self, write: Callable[[], None]) -> None:
        """Call `write` in the thread, once the last write has finished."""

        def attempt() -> None:
            try:
                write()
            except Exception as error:
                self._failure = error

        self.wait()
        self._thread = threading.Thread(target=attempt, daemon=True)
        self._thread.start()

    def poll(self) -> bool:
        """Whether any rank is still writing. A failed write is raised, at the same step on every rank."""
        if self._thread is not None and not self.runtime.on_any_rank(self._thread.is_alive()):
            self.wait()
        return self._thread is not None

    def meet(self) -> None:
        """After a failure: raise unless all ranks get here within seconds of each other."""
        self.wait()
        if self.group is not None:
            dist.monitored_barrier(self.group, timedelta(seconds=MEET_SEC))

    def wait(self) -> None:
        """Return once the last write is committed, or raise its failure."""
        if self._thread is not None:
            self._thread.join()
        failure, self._thread, self._failure = self._failure, None, None
        if failure is not None:
            raise failure
