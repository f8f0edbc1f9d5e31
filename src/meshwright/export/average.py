"""The weights of a checkpoint, or the mean of those of several."""

import logging
from collections.abc import Sequence
from functools import partial

import torch

from meshwright.checkpoint.folders import list_checkpoints
from meshwright.checkpoint.schema import MODEL
from meshwright.checkpoint.store import Checkpoint, find_checkpoint
from meshwright.errors import InputError
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Box
from meshwright.weights.lazy import LazyTensor

logger = logging.getLogger(__name__)


def earlier_checkpoints(newest: Checkpoint, count: int, runtime: Runtime) -> list[Checkpoint]:
    """Those that make `count` with the `newest`. A collective call."""
    if count == 1:
        return []
    listed = runtime.all_gather_objects(list_checkpoints(newest.folder.parent.parent))[0]
    folders = [folder for step, folder in listed if step < newest.step]
    if not 1 < count <= len(folders) + 1:
        raise InputError(
            f"--average {count} must be from 1 to the {len(folders) + 1} checkpoints that are kept."
        )
    found = [find_checkpoint(folder, runtime) for folder in folders[1 - count :]]
    shapes = [{name: entry.shape for name, entry in c.under(MODEL).items()} for c in (newest, *found)]
    if any(other != shapes[0] for other in shapes):
        raise InputError(
            f"The newest {count} checkpoints do not hold the same weights, so they have no mean."
        )
    logger.info("Averaging the steps %s.", ", ".join(str(c.step) for c in (*found, newest)))
    return found


def stored_weights(newest: Checkpoint, earlier: Sequence[Checkpoint] = ()) -> dict[str, LazyTensor]:
    """A tensor of integers, such as a count, is the newest's."""

    def read(key: str, box: Box | None = None) -> torch.Tensor:
        last = newest.read(key, box)
        if not (earlier and last.is_floating_point()):
            return last
        total = sum((checkpoint.read(key, box).double() for checkpoint in earlier), last.double())
        return (total / (len(earlier) + 1)).to(last.dtype)

    return {
        name: LazyTensor(entry.shape, entry.dtype, partial(read, MODEL + name))
        for name, entry in newest.under(MODEL).items()
    }
