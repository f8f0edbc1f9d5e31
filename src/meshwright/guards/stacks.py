"""Seeing where another thread is, without holding on to its frames."""

import sys
from itertools import accumulate, chain, islice, repeat, takewhile
from operator import attrgetter, methodcaller
from types import CodeType
from typing import NamedTuple


class Call(NamedTuple):
    code: CodeType
    line: int | None
    instruction: int


def calls_in(thread: int, depth: int) -> list[Call]:
    """The `depth` innermost calls that `thread` is in, innermost first.

    If a function returned while this thread held its frame, its tensors and events would be freed late, and
    here, which makes a CUDA context on device 0. So only built-in iterators touch the frames, within one call
    of `list`, during which no other thread runs.
    """
    top = map(methodcaller("get", thread), islice(iter(sys._current_frames, None), 1))
    frames = takewhile(bool, accumulate(chain(top, repeat("f_back")), getattr))
    found = list(map(attrgetter("f_code", "f_lineno", "f_lasti"), frames))
    return [Call(*call) for call in found[:depth]]
