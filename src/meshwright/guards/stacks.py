"""Seeing where another thread is, without holding on to its frames."""

import ast
import gc
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, chain, filterfalse, islice, repeat, takewhile
from operator import methodcaller
from typing import NamedTuple

_ONE_WATCHER = threading.Lock()
# A worker that is forked must not inherit the threshold that `_no_collection` sets for a moment.
os.register_at_fork(
    before=_ONE_WATCHER.acquire, after_in_parent=_ONE_WATCHER.release, after_in_child=_ONE_WATCHER.release
)
_DESCRIPTION = re.compile(r"<frame at \w+, file (.*), line (-?\d+), code (.*)> (-?\d+)", re.DOTALL)


class Call(NamedTuple):
    file: str
    line: int
    function: str
    instruction: int


def calls_in(thread: int, depth: int) -> list[Call]:
    """The `depth` innermost calls that `thread` is in, innermost first.

    If a function returned while this thread held its frame, its tensors and events would be freed late, and
    here, which makes a CUDA context on device 0. So only built-in iterators touch the frames, within one call
    of `list`, during which no other thread runs. A frame is read through its `repr`, because reading `f_code`
    calls audit hooks, and one that is written in Python, as filelock's is, lets other threads run.
    """
    top = map(methodcaller("get", thread), islice(iter(sys._current_frames, None), 1))
    frames = takewhile(bool, accumulate(chain(top, repeat("f_back")), getattr))
    described = map("{0!r} {0.f_lasti}".format, islice(frames, depth))
    rest = filterfalse(bool, frames)  # It yields nothing, and makes `frames` let go of the last one.
    with _no_collection():
        found = list(chain(described, rest))
    return [
        Call(ast.literal_eval(match[1]), int(match[2]), match[3], int(match[4]))
        for match in map(_DESCRIPTION.fullmatch, found)
        if match
    ]


@contextmanager
def _no_collection() -> Iterator[None]:
    """Python 3.11 collects garbage within built-in calls too, where a finalizer lets other threads run.

    The frames then change while they are read, which can crash the interpreter. This sets the threshold,
    because the training thread turns the collector off and on at any time.
    """
    with _ONE_WATCHER:
        thresholds = gc.get_threshold()
        gc.set_threshold(0)
        try:
            yield
        finally:
            gc.set_threshold(*thresholds)
