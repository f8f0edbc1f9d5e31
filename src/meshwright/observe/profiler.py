"""Periodic windows of torch's profiler, each written as one compressed trace a rank."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.profiler import ProfilerActivity, profile, record_function

from meshwright.config import Config
from meshwright.config.paths import expanded
from meshwright.runtime.session import Runtime

logger = logging.getLogger(__name__)


class Profiler:
    """A window opens at the first step of this process, and at steps 1 + n × `profile.every`."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        self._settings, self._runtime = config.profile, runtime
        self._dir = expanded(config.profile.dir or Path(config.run.dir, "traces"))
        self._window: profile | None = None
        self._active = range(0)
        self._is_recording = False

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        every = self._settings.every
        if every and self._window is None and (not self._active or (step - 1) % every == 0):
            self._open(step)
        if self._window is None:
            yield
            return
        if step == self._active.start:
            self._window.start_trace()
            self._is_recording = True
        with record_function(f"step {step}"):
            yield
        if step == self._active[-1]:
            self.close()

    def _open(self, step: int) -> None:
        settings, kinds = self._settings, {"CPU", self._runtime.device.type.upper()}
        self._active = range(step + settings.warmup, step + settings.warmup + settings.active)
        self._window = profile(
            activities=[kind for name, kind in ProfilerActivity.__members__.items() if name in kinds],
            with_stack=settings.stacks,
            profile_memory=settings.memory,
            record_shapes=settings.memory,
        )
        self._window.prepare_trace()

    def close(self) -> None:
        """End the open window, and write what it has recorded."""
        window, recorded = self._window, self._is_recording
        self._window, self._is_recording = None, False
        if window is None:
            return
        if not recorded:  # torch can only end a trace that has started.
            window.start_trace()
        window.stop_trace()
        if recorded:
            path = self._dir / f"step-{self._active.start:06d}" / f"rank-{self._runtime.rank}.json.gz"
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                window.export_chrome_trace(str(path))
            except OSError as error:
                logger.warning("Could not write the trace %s: %s.", path, error.strerror)
