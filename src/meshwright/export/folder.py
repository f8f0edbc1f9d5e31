"""Writing a model's folder so that it appears whole or not at all. The ranks share its files."""

import logging
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from meshwright.errors import InputError, RunError
from meshwright.runtime.disk import flush
from meshwright.runtime.session import Runtime
from meshwright.weights.files import write_tensors
from meshwright.weights.index import read_json, write_json
from meshwright.weights.mappers import Tensors

logger = logging.getLogger(__name__)
RECEIPT = "meshwright_export.json"


@dataclass(frozen=True)
class Contents:
    weights: Mapping[str, Tensors]
    """The tensors of each safetensors file."""
    documents: Mapping[str, dict[str, Any]]
    """The values of each JSON file."""
    write_others: Callable[[Path], None]
    """Writes the remaining files, such as the tokenizer's, into a folder."""
    any_rank: bool = True
    """False if only the main rank can read the weights."""


def check_destination(folder: Path, run: str) -> None:
    """Only an empty folder, or an export of the same run with nothing added, is ever replaced."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"Cannot export to {folder}: {existing} is a file.")
    if not os.access(folder.parent if existing == folder else existing, os.W_OK) or folder.is_mount():
        raise InputError(
            f"Cannot create or replace {folder}; export to a new folder in one that you can write."
        )
    if existing == folder and (present := {path.name for path in folder.iterdir()}):
        receipt = read_json(folder / RECEIPT) if RECEIPT in present else {}
        if receipt.get("run") != run or not present <= {RECEIPT, *receipt.get("files", ())}:
            raise InputError(f"{folder} holds files that are no export of this run; choose a new folder.")


def write_folder(folder: Path, contents: Contents, receipt: dict[str, Any], runtime: Runtime) -> None:
    """Write the folder from all ranks, each of which holds one file of weights in memory at a time."""
    unique = runtime.all_gather_objects(uuid.uuid4().hex[:8])[0]
    scratch = folder.parent / f".{folder.name}.{unique}.partial"
    names, writers = list(contents.weights), runtime.world_size if contents.any_rank else 1
    try:
        with runtime.raise_on_all_ranks(), _as_run_error(folder):
            if runtime.is_main_process:
                check_destination(folder, receipt["run"])
                scratch.mkdir(parents=True)
                contents.write_others(scratch)
                for name, values in contents.documents.items():
                    write_json(scratch / name, values)
        for done in range(0, len(names), writers):  # In rounds, so that no rank waits long for another.
            batch = names[done : done + writers]
            with runtime.raise_on_all_ranks(), _as_run_error(folder):
                for name in batch[runtime.rank : runtime.rank + 1]:
                    write_tensors(scratch / name, contents.weights[name])
                    flush(scratch / name)
            logger.info("Wrote %d of %d files of weights.", done + len(batch), len(names))
        with runtime.raise_on_all_ranks(), _as_run_error(folder):
            if runtime.is_main_process:
                _commit(scratch, folder, receipt)
    finally:
        if runtime.is_main_process:
            shutil.rmtree(scratch, ignore_errors=True)


def _commit(scratch: Path, folder: Path, receipt: dict[str, Any]) -> None:
    write_json(
        scratch / RECEIPT,
        {"format_version": 1, **receipt, "files": sorted(path.name for path in scratch.iterdir())},
    )
    for path in (*scratch.iterdir(), scratch):
        flush(path)
    check_destination(folder, receipt["run"])
    old = folder.rename(scratch.with_suffix(".old")) if folder.exists() else None
    scratch.rename(folder)
    flush(folder.parent)
    if old:
        shutil.rmtree(old)


@contextmanager
def _as_run_error(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(f"The export to {folder} failed: {error}") from error
