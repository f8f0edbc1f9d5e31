"""A run's home: its folder, or with `checkpoint.dir` a store, which then also has its history. No torch."""

import contextlib
import hashlib
import os
import tomllib
from pathlib import Path

from meshwright.config import Config
from meshwright.config.paths import absolute, cache_root, expanded, is_url
from meshwright.errors import InputError
from meshwright.runtime.disk import write_atomically
from meshwright.runtime.urls import Location, Url, locate

HISTORY = ("config.toml", "metrics.jsonl", "events.jsonl", "samples.jsonl")
KEPT = "source_files"


def store_of(config: Config) -> Url | None:
    """A folder as `checkpoint.dir` is treated as a store too, unless it is the run's own."""
    place = config.checkpoint.dir
    return None if place is None or absolute(place) == absolute(config.run.dir) else _as_url(place)


def home_of(config: Config) -> Location:
    return store_of(config) or expanded(config.run.dir).absolute()


def follow(path: str | Location) -> Location:
    """Where the checkpoints of this path or URL are. A run's folder may name a store for them."""
    found = locate(path)
    if isinstance(found, Path) and not (found / "checkpoints").exists():
        with contextlib.suppress(OSError, ValueError, RecursionError, LookupError, TypeError):
            return _as_url(tomllib.loads((found / "config.toml").read_text("utf-8"))["checkpoint"]["dir"])
    return found


def _as_url(place: str) -> Url:
    found = locate(place if is_url(place) else f"file://{expanded(place).absolute()}")
    assert isinstance(found, Url)
    return found


def local_run(home: Location) -> Path:
    """A folder with the run's history and kept files: its own, or a fresh copy in the cache."""
    if isinstance(home, Path):
        return home
    folder = cache_root(None) / "runs" / hashlib.sha256(str(home).encode()).hexdigest()[:16] / home.name
    download_run(home, folder)
    return folder


def download_run(store: Url, folder: Path) -> None:
    """Make the folder's history that of the store."""
    for name in (*HISTORY, *(f"{KEPT}/{name}" for name in (store / KEPT).files())):
        target = folder / name
        if not Path(os.path.normpath(target)).is_relative_to(os.path.normpath(folder)):
            raise InputError(f"{store} has an object whose name leads out of the run: {name!r}.")
        try:
            content = (store / name).read_bytes()
        except FileNotFoundError:
            target.unlink(missing_ok=True)
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, content)


def upload_run(folder: Path, store: Url, names: tuple[str, ...]) -> None:
    """Copy these files and folders of the run, as far as it has them."""
    for name in names:
        for path in [folder / name, *sorted((folder / name).rglob("*"))]:
            if path.is_file():
                (store / path.relative_to(folder).as_posix()).write_bytes(path.read_bytes())
