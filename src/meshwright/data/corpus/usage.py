"""What each entry of the token cache was made from, and whether a job is using it."""

import fcntl
import os
import re
import shutil
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from meshwright.config.data import DataSource
from meshwright.data.corpus.cache import read_json, write_json

Stamp = tuple[str, int, int, int]
"""A file's real path, size, modification time and change time."""

_ENTRY_NAME = re.compile(r"[0-9a-f]{32}(\.removed)?")


def stamp_files(files: Iterable[Path]) -> list[Stamp]:
    # The change time catches an edit that keeps the size and restores the modification time.
    stats = ((path, path.stat()) for path in files)
    return [(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]


def record_source(folder: Path, source: DataSource, files: list[Path]) -> None:
    """Write down what an entry is made from, unless that is done already."""
    with suppress(OSError):  # The cache may be read-only.
        if not (folder / "source.json").exists():
            write_json(
                folder / "source.json", {"name": source.path or source.dataset, "files": stamp_files(files)}
            )


def mark_in_use(folder: Path, user: object) -> None:
    """Note the time, and keep the entry from being removed for as long as `user` lives."""
    with suppress(OSError):  # A cache that is read-only, or has no locks, can still be read.
        descriptor = os.open(folder / "used", os.O_RDONLY | os.O_CREAT, 0o666)
        weakref.finalize(user, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.utime(descriptor)


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    size: int
    last_used: float
    source: str | None
    """The path or dataset that the entry was made from. The first release did not record it."""
    is_finished: bool
    is_outdated: bool
    """Whether a file of the source has changed or gone, so that no job will read the entry again."""


def list_entries(root: Path) -> list[CacheEntry]:
    """The entries of the cache at `root`, from the one that was used longest ago."""
    entries = []
    for folder in (root / "tokens").glob("*/"):
        if _ENTRY_NAME.fullmatch(folder.name) and not folder.is_symlink():
            with suppress(FileNotFoundError):  # Another process is changing it.
                entries.append(_read_entry(folder))
    return sorted(entries, key=lambda entry: entry.last_used)


def _read_entry(folder: Path) -> CacheEntry:
    # The time of the build lock changes whenever a process tries it, so it is left out.
    stats = [path.stat() for path in folder.rglob("*") if path.is_file() and path.name != "lock"]
    source = read_json(folder / "source.json")
    return CacheEntry(
        folder,
        size=sum(stat.st_size for stat in stats),
        last_used=max(stat.st_mtime for stat in stats or [folder.stat()]),
        source=source["name"] if source else None,
        is_finished=(folder / "manifest.json").exists(),
        is_outdated=folder.suffix == ".removed" or (source is not None and _has_changed(source["files"])),
    )


def _has_changed(stamps: list[list]) -> bool:
    try:
        return stamp_files(Path(stamp[0]) for stamp in stamps) != list(map(tuple, stamps))
    except OSError as error:  # A file that this user may not see can still be there.
        return isinstance(error, FileNotFoundError | NotADirectoryError)


def remove_entry(folder: Path) -> bool:
    """Remove an entry, unless a process is reading or building it. Returns whether it was removed."""
    removed = folder.with_suffix(".removed")
    try:
        with (folder / "used").open("ab") as used, filelock.FileLock(folder / "lock", blocking=False):
            fcntl.flock(used, fcntl.LOCK_EX | fcntl.LOCK_NB)
            folder.rename(removed)  # So that no job finds a part of the entry.
    except (BlockingIOError, filelock.Timeout):
        return False
    shutil.rmtree(removed)
    return True
