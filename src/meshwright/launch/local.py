"""Calling a function on several ranks of this machine."""

import logging
import pickle
import uuid
from collections.abc import Callable
from typing import Any

from meshwright.errors import InputError
from meshwright.guards.failures import Failure
from meshwright.launch.group import LOOPBACK, Attempt, Group, Stopped, serve_store

logger = logging.getLogger(__name__)
MAX_NPROC = 1024
RESTARTING = "%s\nRestarting from the last checkpoint (%d restarts left)."


def launch(function: Callable[..., Any], nproc: int, *args: Any, device: str = "cpu") -> list[Any]:
    """Call `function(*args)` on `nproc` new ranks, and return what each returned, in rank order.

    The function, its arguments and its results must be picklable. The first `InputError` or `RunError`
    of a rank is raised here; any other failure becomes a `RunError` with that rank's traceback.
    """
    check_nproc(nproc)
    return run_alone(Group(pickle.dumps((function, args)), nproc, fork=device == "cpu"))


def run_alone(group: Group, max_restarts: int = 0, may_stop: bool = False) -> list[Any]:
    """Run the ranks as the only node, again after a failure while restarts are left."""
    job, store, number = uuid.uuid4().hex, serve_store(LOOPBACK), 0
    while True:
        with group.running(Attempt(job, number, [""], LOOPBACK, store.port), 0):
            while (outcome := group.wait(0.5)) is None:
                pass
            if not isinstance(outcome, Failure):
                return outcome
            if may_stop and group.was_stopped(outcome):
                raise Stopped
        if outcome.kind == "input" or group.signals or number == max_restarts:
            raise outcome.error
        number += 1
        logger.warning(RESTARTING, outcome.message, max_restarts - number)


def check_nproc(nproc: int) -> None:
    if not 1 <= nproc <= MAX_NPROC:
        raise InputError(f"--nproc {nproc} must be from 1 to {MAX_NPROC}.")
