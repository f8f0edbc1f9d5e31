"""Initial weights that depend on the seed, the name and an element's place, and not on the layout."""

import hashlib
import math
from collections.abc import Callable

import numpy as np
import torch

from meshwright.runtime.shards import Shard

_BLOCK = 1 << 16  # Elements. Changing it changes every run's initial weights.


def init_normal(shard: Shard, seed: int, std: float) -> None:
    """Fill this rank's part of a tensor that is normal around 0."""
    _fill(
        shard, seed, lambda random, shape: random.standard_normal(shape, dtype=np.float32) * np.float32(std)
    )


def init_uniform(shard: Shard, seed: int, bound: float) -> None:
    """Fill this rank's part of a tensor that is uniform between `-bound` and `bound`."""
    _fill(
        shard,
        seed,
        lambda random, shape: (2 * random.random(shape, dtype=np.float32) - 1) * np.float32(bound),
    )


def _fill(
    shard: Shard, seed: int, draw: Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
) -> None:
    """Draw on the host in fixed blocks of whole rows, and only the blocks that the shard overlaps."""
    if shard.local.numel() == 0:
        return
    local, shape = torch.atleast_1d(shard.local), shard.shape or (1,)
    first, columns = (shard.start or (0,))[0], shard.box.slices[1:]
    rows = max(_BLOCK // math.prod(shape[1:]), 1)
    name = int.from_bytes(hashlib.sha256(shard.name.encode()).digest()[:16], "little")
    for block in range(first // rows, -(-(first + len(local)) // rows)):
        top = block * rows
        values = draw(np.random.default_rng([name, block, seed]), (min(rows, shape[0] - top), *shape[1:]))
        low, high = max(top, first), min(top + rows, first + len(local))
        local[low - first : high - first] = torch.from_numpy(values[(slice(low - top, high - top), *columns)])
