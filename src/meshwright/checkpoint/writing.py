"""Writing a checkpoint: every rank flushes its file, and rank 0 commits them all with one rename."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from meshwright.checkpoint.folders import scratch_name
from meshwright.checkpoint.manifest import (
    MANIFEST,
    File,
    Manifest,
    RunRecord,
    Stored,
    encode_manifest,
    measure,
)
from meshwright.checkpoint.shares import share_to_write
from meshwright.errors import RunError
from meshwright.runtime.disk import flush
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Box, Shard

_RankPart = tuple[dict[str, File], list[tuple[str, Stored]]]  # The file and the tensors that one rank wrote.


def box_key(name: str, box: Box) -> str:
    """The key of a box inside its safetensors file."""
    return f"{name}@{','.join(map(str, box.start))}"


def write_checkpoint(
    folder: Path,
    shards: Sequence[Shard],
    state: dict[str, Any],
    runtime: Runtime,
    *,
    run: RunRecord | None = None,
    group: dist.ProcessGroup | None = None,
) -> None:
    """A collective call. The folder appears whole or not at all, and a failure is raised on every rank.

    `state` holds JSON values. It and `run` are taken from rank 0. `group` holds all ranks.
    """
    group = group or runtime.mesh.world.group

    def on_main(action: Callable[[], Any]) -> Any:
        outcome = [_attempt(action, folder, 0) if runtime.is_main_process else None]
        if group is not None:
            dist.broadcast_object_list(outcome, 0, group)
        if isinstance(outcome[0], RunError):
            raise outcome[0]
        return outcome[0]

    scratch = on_main(lambda: _begin(folder))
    try:
        part = _attempt(lambda: _write_part(scratch, shards, runtime.rank), folder, runtime.rank)
        parts = [part] * runtime.world_size
        if group is not None:
            dist.gather_object(part, parts if runtime.is_main_process else None, 0, group)
        on_main(lambda: _commit(scratch, folder, parts, state, run or RunRecord()))
    except RunError:
        shutil.rmtree(scratch, ignore_errors=True)
        raise


def _attempt(action: Callable[[], Any], folder: Path, rank: int) -> Any:
    """Run `action` and return its failure instead of raising it, so that this rank can tell the others."""
    try:
        return action()
    except RunError as error:
        return error
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        return RunError(f"Rank {rank} could not write {folder}: {reason}. Earlier checkpoints are unharmed.")


def _begin(folder: Path) -> Path:
    if folder.exists():
        raise ValueError("it exists already")
    scratch = scratch_name(folder)
    scratch.mkdir(parents=True)
    return scratch


def _write_part(scratch: Path, shards: Sequence[Shard], rank: int) -> _RankPart:
    name = f"rank-{rank:05d}.safetensors"
    tensors, listed = {}, []
    for shard in share_to_write(shards):
        boxes = []
        if shard.local.numel():
            tensors[box_key(shard.name, shard.box)] = shard.local.detach().cpu().contiguous()
            boxes.append((name, shard.box.start, shard.box.size))
        dtype = str(shard.local.dtype).removeprefix("torch.")
        listed.append((shard.name, Stored(tuple(shard.shape), dtype, boxes)))
    if not tensors:
        return {}, listed
    if not scratch.is_dir():
        raise ValueError(
            "it does not see rank 0's folder, and run.dir must be on a disk that all ranks share"
        )
    save_file(_without_overlaps(tensors), scratch / name)
    (scratch / name).chmod(scratch.stat().st_mode & 0o666)  # safetensors ignores the umask.
    flush(scratch / name)
    return {name: measure(scratch / name)}, listed


def _without_overlaps(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that share bytes. Those that lie side by side in a slab need no copy."""
    apart, end = {}, 0
    for key, tensor in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
        apart[key] = tensor.clone() if tensor.data_ptr() < end else tensor
        end = max(end, tensor.data_ptr() + tensor.nbytes)
    return apart


def _commit(
    scratch: Path, folder: Path, parts: list[_RankPart | RunError], state: dict[str, Any], run: RunRecord
) -> None:
    manifest = Manifest({}, {}, state, run)
    for part in parts:
        if isinstance(part, RunError):
            raise part
        manifest.files.update(part[0])
        for key, stored in part[1]:
            whole = manifest.tensors.setdefault(key, Stored(stored.shape, stored.dtype, []))
            if (whole.shape, whole.dtype) != (stored.shape, stored.dtype):
                raise ValueError(f"the ranks disagree on the shape or dtype of {key}")
            whole.boxes.extend(stored.boxes)
    for key, whole in manifest.tensors.items():
        if not whole.is_covered or len({start for _, start, _ in whole.boxes}) < len(whole.boxes):
            raise ValueError(f"the ranks do not own each element of {key} exactly once")
    (scratch / MANIFEST).write_bytes(encode_manifest(manifest))
    flush(scratch / MANIFEST)
    flush(scratch)
    scratch.rename(folder)
    flush(folder.parent)
