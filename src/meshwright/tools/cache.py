"""`meshwright cache`: what the token cache holds, and removing what is no longer needed. No torch."""

import time
from datetime import datetime
from pathlib import Path

from meshwright.data.corpus.usage import CacheEntry, list_entries, remove_entry
from meshwright.data.progress import printable
from meshwright.errors import InputError


def print_cache(root: Path) -> None:
    entries = list_entries(root)
    for entry in entries:
        print(_describe(entry))
    print(printable(f"{_total(entries)} in {root}."))


def prune_cache(root: Path, unused_days: float | None) -> None:
    """Remove the outdated entries, and those that no job has opened for `unused_days`."""
    removed = []
    for entry in list_entries(root):
        is_old = unused_days is not None and time.time() - entry.last_used >= unused_days * 86400
        if not (is_old or entry.is_outdated):
            continue
        try:
            if remove_entry(entry.folder):
                removed.append(entry)
                print(f"{_describe(entry)}: removed")
            else:
                print(f"{_describe(entry)}: kept, because a job is using it")
        except OSError as error:
            raise InputError(f"Cannot remove {entry.folder}: {error.strerror}.") from None
    print(printable(f"Removed {_total(removed)} from {root}."))


def _describe(entry: CacheEntry) -> str:
    state = "outdated" if entry.is_outdated else "ready" if entry.is_finished else "unfinished"
    used = f"{datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}"
    source = printable(entry.source or "(source not recorded)")
    return f"{entry.folder.name[:12]}  {used}  {entry.size / 1e6:>10,.1f} MB  {state:10}  {source}"


def _total(entries: list[CacheEntry]) -> str:
    count = "1 entry" if len(entries) == 1 else f"{len(entries):,} entries"
    return f"{count} of {sum(entry.size for entry in entries) / 1e6:,.1f} MB"
