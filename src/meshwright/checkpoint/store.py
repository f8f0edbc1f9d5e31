"""Checkpoints that any layout can read: a safetensors file for each rank, and a manifest of their boxes."""

import logging
import math
import socket
import weakref
import zlib
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from meshwright.checkpoint.folders import MANIFEST, list_checkpoints, storage_of
from meshwright.checkpoint.home import follow
from meshwright.checkpoint.manifest import (
    Damaged,
    File,
    Pruned,
    RunRecord,
    Stored,
    check_sizes,
    checked_copy,
    read_manifest,
    unreadable,
)
from meshwright.checkpoint.remote_files import RemoteFile
from meshwright.checkpoint.schema import AnyState, TrainerState, parse_state, trainer_state
from meshwright.checkpoint.writing import box_key
from meshwright.errors import InputError
from meshwright.runtime.fit import check_fit
from meshwright.runtime.session import Runtime, alone_on_cpu
from meshwright.runtime.shards import Box, Shard
from meshwright.runtime.urls import Location, Url, locate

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

    folder: Location
    state: dict[str, Any]
    """As it is stored. `step` and `trainer` give it with its types."""
    tensors: dict[str, Entry]
    files: dict[str, File]
    run: RunRecord
    _resources: ExitStack = field(default_factory=ExitStack)
    _copies: dict[str, Path | RemoteFile] = field(default_factory=dict)
    """The files that this rank has verified, and so has on its machine, and the others that it has opened."""

    def __post_init__(self) -> None:
        weakref.finalize(self, self._resources.close)

    def release(self) -> None:
        """Remove what was downloaded, and let a live run prune the checkpoint."""
        self._copies.clear()
        self._resources.close()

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
                self._read_file(name, parts)
            except OSError as error:
                raise unreadable(self.folder, name, error) from None
            except (SafetensorError, KeyError) as error:
                raise Damaged(self.folder, f"{name} cannot be read ({error})") from None

    def _read_file(self, name: str, parts: list[tuple[Shard, Box, Box]]) -> None:
        path = self.folder / name
        source = self._copies.setdefault(name, RemoteFile(path) if isinstance(path, Url) else path)
        with ExitStack() as stack:
            file: Any = (
                source if isinstance(source, RemoteFile) else stack.enter_context(safe_open(source, "pt"))
            )
            for shard, box, part in parts:
                stored = file.get_slice(box_key(shard.name, box))
                if tuple(stored.get_shape()) != box.size:
                    raise Damaged(self.folder, f"{name} and {MANIFEST} disagree on {shard.name}")
                shard.local[part.within(shard.box).slices] = stored[part.within(box).slices or ...]

    def verify(self, part: int = 0, of: int = 1) -> None:
        """Raise `Damaged` if a file fails its checksum. Ranks can each take a part of the files."""
        for name in list(self.files)[part::of]:
            self._copies[name] = checked_copy(self.folder, name, self.files[name], self._resources)


def open_checkpoint(folder: str | Location) -> Checkpoint:
    """Read the manifest and check the files' sizes. `Checkpoint.verify` checks their contents."""
    folder = locate(folder)
    with ExitStack() as resources:
        storage_of(folder).hold(folder, resources)
        manifest = read_manifest(folder)
        check_sizes(folder, manifest.files)
        tensors = {
            key: _entry(folder, key, stored, manifest.files) for key, stored in manifest.tensors.items()
        }
        claimed = sum(math.prod(entry.shape) * entry.dtype.itemsize for entry in tensors.values())
        if claimed > sum(file.size for file in manifest.files.values()):
            raise Damaged(folder, f"{MANIFEST} lists more than the files hold")
        return Checkpoint(folder, manifest.state, tensors, manifest.files, manifest.run, resources.pop_all())


def find_checkpoint(
    path: str | Location, runtime: Runtime | None = None, checksums: bool = True
) -> Checkpoint:
    """The checkpoint at `path`, or the newest intact one of the run at `path`.

    With a `runtime` the call is collective: all ranks get the same one, and share the checksums.
    """
    runtime = runtime or alone_on_cpu()
    with runtime.raise_on_all_ranks():
        path = follow(path)
    if checkpoint := newest_intact(path, runtime, checksums):
        return checkpoint
    with runtime.raise_on_all_ranks():
        if isinstance(path, Path) and not path.is_dir():
            raise InputError(f"{path} is not a folder; give a run's folder or one of its checkpoints.")
        if not storage_of(path).holds_files(path):
            raise InputError(f"{path} holds no checkpoint; give a run's folder or one of its checkpoints.")
    return _open_intact(path, runtime, checksums)


def _open_intact(folder: Location, runtime: Runtime, checksums: bool) -> Checkpoint:
    try:
        with runtime.raise_on_all_ranks():
            checkpoint = open_checkpoint(folder)
            if checksums:
                checkpoint.verify(runtime.rank, runtime.world_size)
    except InputError as error:  # Each rank has its own error, if it has one. All must act on the same.
        first = runtime.all_gather_objects(error)[0]
        if isinstance(first, Damaged):
            _confirm(first, folder, runtime)
        raise first from None
    runtime.require_same({"the checkpoint's checksum": f"{zlib.crc32(repr(checkpoint.files).encode()):08x}"})
    return checkpoint


def _confirm(damage: Damaged, folder: Location, runtime: Runtime) -> None:
    """One rank's failure to read is not damage, so every node looks at the file."""
    is_intact = False
    if runtime.is_distributed and (runtime.local_rank == 0 or runtime.rank == 1):
        with suppress(InputError), ExitStack() as resources:
            files = open_checkpoint(folder).files
            if damage.file in files:
                checked_copy(folder, damage.file, files[damage.file], resources)
            is_intact = True
    for rank, (host, verdict) in enumerate(runtime.all_gather_objects((socket.gethostname(), is_intact))):
        if verdict:
            raise InputError(
                f"For some ranks {damage.reason} in {folder}, but rank {rank} on {host} reads it intact. "
                "A node has a stale view or a faulty disk, so nothing was changed."
            )


def newest_intact(
    home: Location, runtime: Runtime, checksums: bool = True, tries: int = 5
) -> Checkpoint | None:
    """Open a run's newest undamaged checkpoint. Return None if it never saved, and raise if none is left."""
    # Only one rank lists them, since hosts' caches can differ and a live run can save between two listings.
    names = None
    with runtime.raise_on_all_ranks():
        if runtime.is_main_process:
            names = [[f.name for _, f in list_checkpoints(home, set_aside=aside)] for aside in (False, True)]
    listed, set_aside = runtime.all_gather_objects(names)[0]
    passed: list[Damaged] = []
    for name in reversed(listed):
        try:
            checkpoint = _open_intact(home / "checkpoints" / name, runtime, checksums)
        except Damaged as damage:
            passed.append(damage)
            continue
        except Pruned:
            if not tries:
                raise
            return newest_intact(home, runtime, checksums, tries - 1)
        for skipped in passed:
            logger.warning("Passing over %s: %s.", skipped.folder.name, skipped.reason)
        return checkpoint
    lines = [f"  {damage.folder.name}: {damage.reason}" for damage in passed]
    lines += [f"  {name}: set aside earlier" for name in set_aside]
    if lines:
        advice = "Restore one from a copy, or use another run.dir to start over."
        raise InputError("\n".join([f"No checkpoint of {home} is intact:", *lines, advice]))
    return None


def _entry(folder: Location, key: str, stored: Stored, files: dict[str, File]) -> Entry:
    dtype = vars(torch).get(stored.dtype)
    boxes = tuple((name, Box(start, size)) for name, start, size in stored.boxes)
    fits = all(name in files and _inside(box, stored.shape) for name, box in boxes)
    if not (isinstance(dtype, torch.dtype) and fits and stored.is_covered):
        raise Damaged(folder, f"{MANIFEST} does not describe all of {key}")
    return Entry(stored.shape, dtype, boxes)


def _inside(box: Box, shape: tuple[int, ...]) -> bool:
    return len(box.start) == len(box.size) == len(shape) and box.overlap(Box.whole(shape)) == box
