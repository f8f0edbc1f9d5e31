"""Cache entries: folders of flat arrays. One process builds an entry, and writes its manifest last."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from meshwright.errors import InputError
from meshwright.runtime.disk import write_atomically

FORMAT_VERSION = 1
EntryInfo = dict[str, Any]


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps([FORMAT_VERSION, *values], sort_keys=True).encode()).hexdigest()[:32]


def content_digest(paths: Iterable[Path]) -> str:
    parts = []
    for path in paths:
        with path.open("rb") as file:
            parts.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest(parts)


def open_entry(folder: Path, build: Callable[[], EntryInfo], waiting: Callable[[], None]) -> EntryInfo:
    """The entry's manifest, after building the entry if needed. A finished one is read without a lock."""
    if manifest := finished_entry(folder):
        return manifest
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / "lock")
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            waiting()
            lock.acquire()
        try:
            if manifest := finished_entry(folder):
                return manifest
            (folder / "manifest.json").unlink(missing_ok=True)
            manifest = build()
            manifest["sizes"] = {path.name: path.stat().st_size for path in sorted(folder.glob("*.bin"))}
            write_json(folder / "manifest.json", manifest)
            return manifest
        finally:
            lock.release()
    except OSError as error:
        raise InputError(
            f"Cannot prepare data in {folder}: {error}. data.cache_dir sets the place."
        ) from None


def finished_entry(folder: Path) -> EntryInfo | None:
    manifest = read_json(folder / "manifest.json")
    try:
        whole = manifest and all((folder / name).stat().st_size == n for name, n in manifest["sizes"].items())
    except (OSError, KeyError):
        return None
    return manifest if whole else None


def read_json(path: Path) -> EntryInfo | None:
    """Read a file of `write_json`. Return None if it is missing, damaged or of another version."""
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return values if isinstance(values, dict) and values.pop("version", None) == FORMAT_VERSION else None


def write_json(path: Path, values: EntryInfo) -> None:
    write_atomically(path, json.dumps({"version": FORMAT_VERSION, **values}).encode(), durable=True)


class ArrayWriter:
    """Appends to the arrays of an entry, after cutting each back to a size that was synced before."""

    def __init__(self, folder: Path, names: Iterable[str], sizes: dict[str, int]) -> None:
        self._files = {name: (folder / f"{name}.bin").open("ab") for name in names}
        for name, file in self._files.items():
            file.truncate(sizes.get(name, 0))

    def append(self, name: str, values: Any, dtype: str = "<i8") -> None:
        self._files[name].write(np.ascontiguousarray(values, dtype).data)

    def sync(self) -> dict[str, int]:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        return {name: os.fstat(file.fileno()).st_size for name, file in self._files.items()}

    def close(self) -> None:
        for file in self._files.values():
            file.close()


def map_array(path: Path, dtype: str = "<i8", offset: int = 0, count: int | None = None) -> np.ndarray:
    if path.stat().st_size == offset or count == 0:
        return np.empty(0, dtype)  # An empty file cannot be mapped.
    return np.asarray(np.memmap(path, dtype, "r", offset, count))
