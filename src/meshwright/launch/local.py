"""Calling a function on several ranks of this machine."""

from collections.abc import Callable
from typing import Any

from meshwright.errors import InputError
from meshwright.launch.agent import Agent
from meshwright.launch.nodes import one_node

MAX_NPROC = 1024


def launch(function: Callable[..., Any], nproc: int, *args: Any, device: str = "cpu") -> list[Any]:
    """Call `function(*args)` on `nproc` new ranks, and return what each returned, in rank order.

    The function, its arguments and its results must be picklable. The first `InputError` or `RunError`
    of a rank is raised here; any other failure becomes a `RunError` with that rank's traceback.
    """
    check_nproc(nproc)
    with one_node() as nodes:
        return Agent(function, args, nproc, nodes, fork=device == "cpu").results()


def check_nproc(nproc: int) -> None:
    if not 1 <= nproc <= MAX_NPROC:
        raise InputError(f"--nproc {nproc} must be from 1 to {MAX_NPROC}.")
