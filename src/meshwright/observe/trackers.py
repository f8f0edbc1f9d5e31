"""Trackers get a copy of each line of metrics. None of them can end a run."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from meshwright.config import Config

logger = logging.getLogger(__name__)
MAX_FAILURES = 3


class Tracker:
    """Subclass it and define `log`. Its methods are called on the main rank only."""

    def start(self, config: Config, hyperparameters: Mapping[str, Any], step: int) -> None:
        """Connect here. `hyperparameters` is the job as flat keys; `step` is 0, or the step resumed from."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """With the step's line of `metrics.jsonl`, less `step`."""

    def close(self, failed: bool) -> None:
        """When `fit` ends, for whatever reason."""

    def state_dict(self) -> dict[str, Any]:
        """JSON values to keep in a checkpoint, such as the id of a run."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """On a resume, before `start`."""


class Trackers:
    """Calls each tracker, and turns its failures into warnings."""

    def __init__(self, trackers: Sequence[Tracker], states: Mapping[str, Any]) -> None:
        """`states` comes from a checkpoint. That of a tracker which is absent or failing is passed on."""
        self._states, self._failures = dict(states), Counter[str]()
        self._started: dict[str, Tracker] = {}
        self._trackers: dict[str, Tracker] = {}
        for tracker in trackers:
            name = type(tracker).__name__
            self._trackers[f"{name} {len(self._trackers) + 1}" if name in self._trackers else name] = tracker

    def start(self, config: Config, step: int) -> None:
        settings = dict(_flat(config.model_dump(mode="json", exclude={"log": {"hyperparameters"}})))

        def start(name: str, tracker: Tracker) -> None:
            if name in self._states:
                tracker.load_state_dict(self._states[name])
            tracker.start(config, settings | config.log.hyperparameters, step)
            self._started[name] = tracker

        self._each(self._trackers, "start, and is left out", start)
        self.state()  # So that a failure before the first checkpoint does not lose the run's id.

    def log(self, record: Mapping[str, Any]) -> None:
        def log(name: str, tracker: Tracker) -> None:
            self._failures[name] += 1
            tracker.log(record["step"], {key: value for key, value in record.items() if key != "step"})
            self._failures[name] = 0

        working = {name: t for name, t in self._started.items() if self._failures[name] < MAX_FAILURES}
        self._each(working, f"log step {record['step']}", log)
        for name in working:
            if self._failures[name] == MAX_FAILURES:  # Each attempt may cost a network's timeout.
                logger.warning("The tracker %s is left out after %d failures in a row.", name, MAX_FAILURES)

    def state(self) -> dict[str, Any]:
        def keep(name: str, tracker: Tracker) -> None:
            self._states[name] = json.loads(json.dumps(tracker.state_dict(), allow_nan=False))

        self._each(self._started, "give its state", keep)
        return dict(self._states)

    def close(self, failed: bool) -> None:
        self._each(self._started, "close", lambda _, tracker: tracker.close(failed))

    def _each(self, trackers: dict[str, Tracker], what: str, action: Callable[[str, Tracker], None]) -> None:
        for name, tracker in trackers.items():
            try:
                action(name, tracker)
            except Exception as error:
                logger.warning("The tracker %s failed to %s: %s: %s", name, what, type(error).__name__, error)


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value
