"""Keeping Python's cycle collector out of steps.

Left alone, it stops each rank at another moment, for longer the more objects there are, and every pause holds
up all ranks at the next collective.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_STEPS_BETWEEN_FULL_COLLECTIONS = 100


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def collect_garbage(step: int | None = None) -> None:
    """All ranks collect in the same steps: the young objects in each, and all objects now and then."""
    gc.collect(2 if step is not None and step % _STEPS_BETWEEN_FULL_COLLECTIONS == 0 else 1)
