"""The checkpoints of a run as folders: naming, listing, setting aside and removing. No torch."""

import itertools
import re
import shutil
import uuid
from pathlib import Path

_NAME = re.compile(r"step-([0-9]{6,})(\.damaged-[0-9]+)?")


def checkpoint_folder(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:06d}"


def list_checkpoints(run_dir: Path, *, set_aside: bool = False) -> list[tuple[int, Path]]:
    """List steps and folders, oldest first: the usable ones, or those that a resume set aside as damaged."""
    matches = [(_NAME.fullmatch(path.name), path) for path in (run_dir / "checkpoints").glob("step-*")]
    return sorted((int(match[1]), path) for match, path in matches if match and bool(match[2]) == set_aside)


def scratch_name(folder: Path) -> Path:
    """A hidden name for a checkpoint that is being written or removed, so that no reader sees half of it."""
    return folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")


def remove(folder: Path) -> None:
    scratch = folder.rename(scratch_name(folder))
    if scratch.is_symlink():
        scratch.unlink()
    else:
        shutil.rmtree(scratch)


def remove_scratch(run_dir: Path) -> None:
    for path in (run_dir / "checkpoints").glob(".step-*.partial"):
        shutil.rmtree(path, ignore_errors=True)


def set_aside(folder: Path) -> Path:
    """Move a damaged checkpoint out of the way of saving and pruning."""
    names = (folder.with_name(f"{folder.name}.damaged-{number}") for number in itertools.count(1))
    return folder.rename(next(name for name in names if not name.exists()))
