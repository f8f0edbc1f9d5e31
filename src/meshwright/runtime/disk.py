"""Making what was written durable. No torch."""

import os
from pathlib import Path


def flush(path: Path) -> None:
    """Have a file's contents, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
