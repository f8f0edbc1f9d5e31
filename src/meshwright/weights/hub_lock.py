"""Letting one process at a time download a model into the Hub's cache.

The lock lies in the cache, so one rank downloads for all nodes that share it, and one on each node that
does not. The Hub's own locks come too late for that: each rank has asked about each file by then.
"""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path

from meshwright.errors import InputError


@contextlib.contextmanager
def taking_turns(repository: str) -> Iterator[None]:
    """Hold the lock. If the body fails, the processes that waited raise its error and do not try again."""
    from huggingface_hub import constants
    from huggingface_hub.utils import WeakFileLock

    folder = Path(constants.HF_HUB_CACHE, ".locks", f"models--{repository.replace('/', '--')}")
    note = folder / "meshwright.failure"
    before = _read(note)
    with contextlib.ExitStack() as lock:
        with contextlib.suppress(OSError):  # The download says what is wrong with the cache.
            folder.mkdir(parents=True, exist_ok=True)
            lock.enter_context(WeakFileLock(folder / "meshwright.lock"))
        if (failure := _read(note)) != before and (message := failure.partition("\n")[2]):
            raise InputError(message)
        try:
            yield
        except InputError as error:
            with contextlib.suppress(OSError):
                note.write_text(f"{uuid.uuid4()}\n{error}", encoding="utf-8")
            raise


def _read(note: Path) -> str:
    try:
        return note.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
