"""Paths as users write them."""

import os
from pathlib import Path


def expanded(path: str | Path) -> Path:
    """The path with `~` expanded. `~name` stays as it is if there is no such user, as in a shell."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (`Path.expanduser` would raise)
