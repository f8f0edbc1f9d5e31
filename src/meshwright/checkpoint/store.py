"""Checkpoints that any layout can read: a safetensors file for each rank, and a manifest of their boxes."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from meshwright.checkpoint.folders import list_checkpoints
from meshwright.checkpoint.manifest import (
    MANIFEST,
    Damaged,
    File,
    RunRecord,
    Stored,
    check_files,
    read_manifest,
)
from meshwright.checkpoint.schema import AnyState, TrainerState, parse_state, trainer_state
from meshwright.checkpoint.writing import box_key
from meshwright.config.paths import expanded
from meshwright.errors import InputError
from meshwright.runtime.fit import check_fit
from meshwright.runtime.session import Runtime, alone_on_cpu
from meshwright.runtime.shards import Box, Shard

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    shape: tuple[int, ...]
    dtype: torch.dtype
    boxes: tuple[tuple[str, Box], ...]
    """The file's name and the box of each stored part."""


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """An opened checkpoint. Reading takes only the parts asked for, and involves no other rank."""

    folder: Path
    state: dict[str, Any]
    """As it is stored. `step` and `trainer` give it with its types."""
    tensors: dict[str, Entry]
    files: dict[str, File]
    run: RunRecord

    @cached_property
    def step(self) -> int:
        return parse_state(AnyState, self.state, self.folder).step

    @cached_property
    def trainer(self) -> TrainerState | None:
        """The trainer's state, or None if a hand-written loop wrote the checkpoint."""
        return trainer_state(self.state, self.folder)

    @property
    def has_frozen(self) -> bool:
        return self.trainer is None or self.trainer.has_frozen

    def under(self, prefix: str) -> dict[str, Entry]:
        """The tensors whose keys begin with `prefix`, by the rest of their keys."""
        return {key.removeprefix(prefix): e for key, e in self.tensors.items() if key.startswith(prefix)}

    def read(self, key: str, box: Box | None = None) -> torch.Tensor:
        """Read a tensor, or one box of it, to the host."""
        if key not in self.tensors:
            raise InputError(f"The checkpoint {self.folder} has no tensor {key}.")
        entry = self.tensors[key]
        box = box or Box.whole(entry.shape)
        local = torch.zeros(box.size, dtype=entry.dtype, device="cpu")
        self.read_into([Shard(key, entry.shape, box.start, local)])
        return local

    @torch.no_grad()
    def read_into(self, shards: Sequence[Shard]) -> None:
        """Fill each shard, converting the dtype. Nothing is changed if a key is missing or misshapen."""
        shapes = {shard.name: shard.shape for shard in shards}
        check_fit(self.folder, {key: self.tensors[key] for key in shapes if key in self.tensors}, shapes)
        for shard in shards:
            if shard.local.numel() and not _inside(shard.box, shard.shape):
                raise InputError(f"{shard.name} of shape {list(shard.shape)} does not contain {shard.box}.")
        by_file: dict[str, list[tuple[Shard, Box, Box]]] = {}
        for shard in shards:
            for name, box in self.tensors[shard.name].boxes:
                if (part := box.overlap(shard.box)) is not None:
                    by_file.setdefault(name, []).append((shard, box, part))
        for name, parts in by_file.items():
            try:
                with safe_open(self.folder / name, "pt") as file:
                    for shard, box, part in parts:
                        stored = file.get_slice(box_key(shard.name, box))
                        if tuple(stored.get_shape()) != box.size:
                            raise Damaged(self.folder, f"{name} and {MANIFEST} disagree on {shard.name}")
                        shard.local[part.within(shard.box).slices] = stored[part.within(box).slices or ...]
            except (OSError, SafetensorError) as error:
                raise Damaged(self.folder, f"{name} cannot be read ({error})") from None

    def verify(self, part: int = 0, of: int = 1) -> None:
        """Raise `Damaged` if a file fails its checksum. Ranks can each take a part of the files."""
        check_files(self.folder, dict(list(self.files.items())[part::of]), checksums=True)


def open_checkpoint(folder: str | Path) -> Checkpoint:
    """Read the manifest and check the files' sizes. `Checkpoint.verify` checks their contents."""
    folder = Path(folder)
    manifest = read_manifest(folder)
    check_files(folder, manifest.files, checksums=False)
    tensors = {key: _entry(folder, key, stored, manifest.files) for key, stored in manifest.tensors.items()}
    claimed = sum(math.prod(entry.shape) * entry.dtype.itemsize for entry in tensors.values())
    if claimed > sum(file.size for file in manifest.files.values()):
        raise Damaged(folder, f"{MANIFEST} lists more than the files hold")
    return Checkpoint(folder, manifest.state, tensors, manifest.files, manifest.run)


def find_checkpoint(path: str | Path, runtime: Runtime | None = None, checksums: bool = True) -> Checkpoint:
    """The checkpoint at `path`, or the newest whole one of the run at `path`.

    With a `runtime` the call is collective: all ranks get the same one, and share the checksums.
    """
    path, runtime = expanded(path), runtime or alone_on_cpu()
    if checkpoint := newest_whole(path, runtime, checksums):
        return checkpoint
    with runtime.raise_on_all_ranks():
        if not path.is_dir():
            raise InputError(f"{path} is not a folder; give a run's folder or one of its checkpoints.")
        if not (path / MANIFEST).exists() and not any(path.glob("rank-*.safetensors")):
            raise InputError(f"{path} holds no checkpoint; give a run's folder or one of its checkpoints.")
    return _open_whole(path, runtime, checksums)


def _open_whole(folder: Path, runtime: Runtime, checksums: bool) -> Checkpoint:
    with runtime.raise_on_all_ranks():
        checkpoint = open_checkpoint(folder)
        if checksums:
            checkpoint.verify(runtime.rank, runtime.world_size)
    return checkpoint


def newest_whole(run_dir: Path, runtime: Runtime, checksums: bool = True) -> Checkpoint | None:
    """Open a run's newest undamaged checkpoint. Return None if it never saved, and raise if none is left."""
    # Only one rank lists them, since hosts' caches can differ and a live run can save between two listings.
    listings = None
    if runtime.is_main_process:
        listings = list_checkpoints(run_dir), list_checkpoints(run_dir, set_aside=True)
    listed, set_aside = runtime.all_gather_objects(listings)[0]
    passed: list[Damaged] = []
    for _, folder in reversed(listed):
        try:
            checkpoint = _open_whole(folder, runtime, checksums)
        except Damaged as damage:
            passed.append(damage)
            continue
        for skipped in passed:
            logger.warning("Passing over %s: %s.", skipped.folder.name, skipped.reason)
        return checkpoint
    lines = [f"  {damage.folder.name}: {damage.reason}" for damage in passed]
    lines += [f"  {path.name}: set aside earlier" for _, path in set_aside]
    if lines:
        advice = "Restore one from a copy, or use another run.dir to start over."
        raise InputError("\n".join([f"No checkpoint of {run_dir} is whole:", *lines, advice]))
    return None


def _entry(folder: Path, key: str, stored: Stored, files: dict[str, File]) -> Entry:
    dtype = vars(torch).get(stored.dtype)
    boxes = tuple((name, Box(start, size)) for name, start, size in stored.boxes)
    fits = all(name in files and _inside(box, stored.shape) for name, box in boxes)
    if not (isinstance(dtype, torch.dtype) and fits and stored.is_covered):
        raise Damaged(folder, f"{MANIFEST} does not describe all of {key}")
    return Entry(stored.shape, dtype, boxes)


def _inside(box: Box, shape: tuple[int, ...]) -> bool:
    return len(box.start) == len(box.size) == len(shape) and box.overlap(Box.whole(shape)) == box
