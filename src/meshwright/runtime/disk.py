"""Writing files so that a crash leaves them whole. No torch."""

import os
import uuid
from pathlib import Path


def flush(path: Path) -> None:
    """Have a file's contents, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Replace a file so that a reader never sees a part of it. If `durable`, not even after a power cut."""
    draft = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        draft.write_bytes(content)
        if durable:
            flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
