"""Trackers get a copy of each line of metrics, each in its own thread. None can end a run or hold it up."""

import contextvars
import json
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from meshwright.config import Config

logger = logging.getLogger(__name__)
MAX_FAILURES = 3
MAX_BACKLOG = 10_000  # Lines that may wait for one tracker.
PATIENCE_SEC = 3.0  # How long the first step and each save wait for all trackers together.
CLOSING_PATIENCE_SEC = 15.0  # No step or save is left by then, and a tracker may have much to upload.


class Tracker:
    """Subclass it and define `log`. Its methods are called in order, in one thread of the main rank."""

    def start(self, config: Config, hyperparameters: Mapping[str, Any], step: int) -> None:
        """Connect here. `hyperparameters` is the job as flat keys; `step` is 0, or the step resumed from."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Called with the step's line of `metrics.jsonl`, without its `step` key."""

    def log_samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        """Called before `log` with each prompt of `[samples]` and the text that the model wrote."""

    def close(self, failed: bool) -> None:
        """Called when `fit` ends, for whatever reason."""

    def state_dict(self) -> dict[str, Any]:
        """JSON values to keep in a checkpoint, such as the id of a run."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on a resume, before `start`."""


class RunIdTracker(Tracker):
    """A tracker whose state only names its run, so that a checkpoint gets it even while the tracker hangs."""

    def run_id(self) -> dict[str, Any]:
        """The state as far as it is known. Another thread may ask at any time, so this never blocks."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return self.run_id()


class Trackers:
    """Hands each call to the trackers' threads, and waits for an answer no longer than a few seconds."""

    def __init__(self, trackers: Sequence[Tracker], states: Mapping[str, Any]) -> None:
        """`states` comes from a checkpoint. An absent or failing tracker's state goes on to the next one."""
        self._states = dict(states)
        self._workers: dict[str, _Worker] = {}
        for tracker in trackers:
            name = type(tracker).__name__
            name = f"{name} {len(self._workers) + 1}" if name in self._workers else name
            self._workers[name] = _Worker(name, tracker, states.get(name))

    def start(self, config: Config, step: int) -> None:
        settings = dict(_flat(config.model_dump(mode="json", exclude={"log": {"hyperparameters"}})))
        for worker in self._workers.values():
            worker.start(config, settings | config.log.hyperparameters, step)
        # Asking for the state now keeps the run's id, should the tracker fail before the first checkpoint.
        for name in self._late(_Worker.refresh_state, PATIENCE_SEC):
            logger.info("The tracker %s is still starting. It will get its lines once it has.", name)

    def log(self, record: Mapping[str, Any]) -> None:
        for worker in self._workers.values():
            worker.log(record["step"], "log", {key: value for key, value in record.items() if key != "step"})
            worker.catch_up()

    def log_samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        for worker in self._workers.values():
            worker.log(step, "log_samples", samples)

    def state(self) -> dict[str, Any]:
        """Each tracker's state after the lines so far, or the last that it gave if it is behind."""
        for name in self._late(_Worker.refresh_state, PATIENCE_SEC):
            logger.warning("The tracker %s is behind, so the checkpoint has its last known state.", name)
        known = {name: worker.last_state for name, worker in self._workers.items()}
        return self._states | {name: state for name, state in known.items() if state is not None}

    def close(self, failed: bool) -> None:
        for name in self._late(lambda worker: worker.close(failed), CLOSING_PATIENCE_SEC):
            self._workers[name].abandon()
            logger.warning("The tracker %s did not close in time. metrics.jsonl has what it may lack.", name)

    def _late(self, request: Callable[["_Worker"], threading.Event], patience: float) -> list[str]:
        """Make a request of every tracker, and return the names of those that do not answer in time."""
        began, late = time.monotonic(), []
        for worker, done in [(worker, request(worker)) for worker in self._workers.values()]:
            # A call that has hung for a while has used up that much of the patience.
            deadline = min(began, worker.busy_since or began) + patience
            while not done.wait(0.02) and time.monotonic() < deadline:
                worker.catch_up()
            if not done.is_set():
                late.append(worker.name)
        return late


class _WrongThread(Exception):
    """The tracker holds something that works only in the thread that made it, as a sqlite connection does."""


class _Worker:
    """The thread that calls one tracker, and turns its failures into warnings. Only `catch_up` may block."""

    def __init__(self, name: str, tracker: Tracker, state: Any) -> None:
        self.name, self._tracker, self._state = name, tracker, state
        self.busy_since: float | None = None
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._refreshing: threading.Event | None = None
        self._failures = 0
        self._refused: list[Callable[[], object]] = []
        self._is_inline = False
        self._is_loaded = self._is_started = self._is_abandoned = self._has_dropped = False

    @property
    def last_state(self) -> Any:
        if self._is_loaded and isinstance(self._tracker, RunIdTracker):
            return self._tracker.run_id()
        return self._state

    def start(self, config: Config, hyperparameters: Mapping[str, Any], step: int) -> None:
        def start() -> None:
            if self._state is not None:
                self._tracker.load_state_dict(self._state)
            self._is_loaded = True
            self._tracker.start(config, hyperparameters, step)
            self._is_started = True

        self._calls.put(lambda: self._attempt("start, and is left out", start))
        # As a daemon, a thread that hangs does not keep the process from exiting.
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(self._serve,), name=self.name, daemon=True).start()

    def log(self, step: int, method: str, values: Any) -> None:
        def log() -> None:
            if self._is_started and self._failures < MAX_FAILURES and not self._is_abandoned:
                worked = self._attempt(
                    f"log step {step}", lambda: getattr(self._tracker, method)(step, values)
                )
                self._failures = 0 if worked else self._failures + 1
                if self._failures == MAX_FAILURES:
                    logger.warning(
                        "The tracker %s is left out after %d failures in a row.", self.name, MAX_FAILURES
                    )

        if self._calls.qsize() < MAX_BACKLOG:
            self._calls.put(log)
        elif not self._has_dropped:
            self._has_dropped = True
            logger.warning(
                "The tracker %s is %d lines behind. From step %d it misses the lines that find it so.",
                self.name,
                MAX_BACKLOG,
                step,
            )

    def refresh_state(self) -> threading.Event:
        def keep() -> None:
            self._state = json.loads(json.dumps(self._tracker.state_dict(), allow_nan=False))

        if self._refreshing is None or self._calls.qsize() < MAX_BACKLOG:
            self._refreshing = self._request("give its state", keep)
        return self._refreshing

    def close(self, failed: bool) -> threading.Event:
        closed = self._request("close", lambda: self._tracker.close(failed))
        self._calls.put(None)
        return closed

    def abandon(self) -> None:
        """Drop the waiting lines. If the tracker ever answers, it is only closed."""
        self._is_abandoned = True

    def _request(self, what: str, action: Callable[[], None]) -> threading.Event:
        done = threading.Event()

        def call() -> None:
            if self._is_started:
                self._attempt(what, action)
            done.set()

        self._calls.put(call)
        return done

    def _serve(self) -> None:
        for call in iter(self._calls.get, None):
            try:
                call()
            except _WrongThread:
                logger.info("The tracker %s cannot run in its own thread, so steps wait for it.", self.name)
                self._refused.append(call)
                self._is_inline = True
                return

    def catch_up(self) -> None:
        """If the tracker has refused its own thread, make the calls that wait for it in this one."""
        while self._is_inline and (self._refused or not self._calls.empty()):
            if call := self._refused.pop() if self._refused else self._calls.get():
                call()

    def _attempt(self, what: str, action: Callable[[], None]) -> bool:
        self.busy_since = time.monotonic()
        try:
            action()
        except (Exception, SystemExit) as error:
            if "thread" in str(error).lower() and not self._is_inline:
                raise _WrongThread from error
            logger.warning(
                "The tracker %s failed to %s: %s: %s", self.name, what, type(error).__name__, error
            )
            return False
        finally:
            self.busy_since = None
        return True


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value
