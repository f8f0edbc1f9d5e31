"""Writing a checkpoint: every rank flushes its file, and rank 0 commits them all at once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from meshwright.checkpoint.folders import storage_of
from meshwright.checkpoint.manifest import (
    File,
    Manifest,
    RunRecord,
    Stored,
    encode_manifest,
    measure,
)
from meshwright.checkpoint.shares import share_to_write
from meshwright.errors import InputError, RunError
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Box, Shard
from meshwright.runtime.urls import Location

_RankPart = tuple[dict[str, File], list[tuple[str, Stored]]]  # The file and the tensors that one rank wrote.


def box_key(name: str, box: Box) -> str:
    """The key of a box inside its safetensors file."""
    return f"{name}@{','.join(map(str, box.start))}"


def write_checkpoint(
    folder: Location,
    shards: Sequence[Shard],
    state: dict[str, Any],
    runtime: Runtime,
    *,
    run: RunRecord | None = None,
    group: dist.ProcessGroup | None = None,
    before_commit: Callable[[], None] = lambda: None,
) -> None:
    """A collective call. The folder appears whole or not at all, and a failure is raised on every rank.

    `state` holds JSON values. It and `run` are taken from rank 0. `group` holds all ranks.
    """
    group, storage = group or runtime.mesh.world.group, storage_of(folder)

    def on_main(action: Callable[[], Any]) -> Any:
        outcome = [_attempt(action, folder, 0) if runtime.is_main_process else None]
        if group is not None:
            dist.broadcast_object_list(outcome, 0, group)
        if isinstance(outcome[0], InputError | RunError):
            raise outcome[0]
        return outcome[0]

    name, ending = on_main(lambda: _named(*storage.begin(folder)))
    scratch = folder.parent / name  # Nodes' paths may differ.
    file = f"rank-{runtime.rank:05d}{ending}.safetensors"
    try:
        part = _attempt(lambda: _write_part(scratch / file, shards), folder, runtime.rank)
        parts = [part] * runtime.world_size
        if group is not None:
            dist.gather_object(part, parts if runtime.is_main_process else None, 0, group)

        def commit() -> None:
            manifest = encode_manifest(_joined(parts, state, run or RunRecord()))
            before_commit()
            storage.commit(scratch, folder, manifest)

        on_main(commit)
    except (InputError, RunError):
        storage.abandon(scratch)
        raise


def _named(scratch: Location, ending: str) -> tuple[str, str]:
    return scratch.name, ending


def _attempt(action: Callable[[], Any], folder: Location, rank: int) -> Any:
    """Run `action` and return its failure instead of raising it, so that this rank can tell the others."""
    try:
        return action()
    except (InputError, RunError) as error:
        return error
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        return RunError(f"Rank {rank} could not write {folder}: {reason}. Earlier checkpoints are unharmed.")


def _write_part(file: Location, shards: Sequence[Shard]) -> _RankPart:
    name = file.name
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
    with storage_of(file).writing(file) as local:
        save_file(_without_overlaps(tensors), local)
        return {name: measure(local)}, listed


def _without_overlaps(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that share bytes. Those that lie side by side in a slab need no copy."""
    apart, end = {}, 0
    for key, tensor in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
        apart[key] = tensor.clone() if tensor.data_ptr() < end else tensor
        end = max(end, tensor.data_ptr() + tensor.nbytes)
    return apart


def _joined(parts: list[_RankPart | Exception], state: dict[str, Any], run: RunRecord) -> Manifest:
    manifest = Manifest({}, {}, state, run)
    for part in parts:
        if isinstance(part, Exception):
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
    return manifest
