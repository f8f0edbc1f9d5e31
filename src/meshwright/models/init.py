"""Initial weights that depend on the seed, the name and an element's place, and not on the layout."""

import hashlib
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from meshwright.runtime.device import cores_of_rank
from meshwright.runtime.environment import find_place
from meshwright.runtime.shards import Shard

_BLOCK = 1 << 16  # Elements. Changing it changes every run's initial weights.
_PIECE = 1 << 20  # The most elements that a thread draws at a time, unless one row has more.
_MAX_THREADS = 32  # Seeding a block holds Python's lock, which more threads would only queue for.


def init_normal(shard: Shard, seed: int, std: float) -> None:
    """Fill this rank's part of a tensor that is normal around 0."""

    def draw(random: np.random.Generator, block: np.ndarray) -> None:
        random.standard_normal(dtype=np.float32, out=block)
        block *= np.float32(std)

    _fill(shard, seed, draw)


def init_uniform(shard: Shard, seed: int, bound: float) -> None:
    """Fill this rank's part of a tensor that is uniform between `-bound` and `bound`."""

    def draw(random: np.random.Generator, block: np.ndarray) -> None:
        block[:] = (2 * random.random(block.shape, dtype=np.float32) - 1) * np.float32(bound)

    _fill(shard, seed, draw)


def _fill(shard: Shard, seed: int, draw: Callable[[np.random.Generator, np.ndarray], None]) -> None:
    """Draw on the host in fixed blocks of whole rows, and only the blocks that the shard overlaps.

    Each block has its own generator, so the values do not depend on which thread draws it.
    """
    if shard.local.numel() == 0:
        return
    local, shape = torch.atleast_1d(shard.local), shard.shape or (1,)
    first, columns = (shard.start or (0,))[0], shard.box.slices[1:]
    rows = max(_BLOCK // math.prod(shape[1:]), 1)
    name = int.from_bytes(hashlib.sha256(shard.name.encode()).digest()[:16], "little")

    def draw_piece(blocks: range) -> np.ndarray:
        top, bottom = blocks.start * rows, min(blocks.stop * rows, shape[0])
        values = np.empty((bottom - top, *shape[1:]), np.float32)
        for index, block in enumerate(blocks):
            draw(np.random.default_rng([name, block, seed]), values[index * rows : (index + 1) * rows])
        return values[(slice(max(first - top, 0), first + len(local) - top), *columns)]

    blocks, threads = range(first // rows, -(-(first + len(local)) // rows)), _threads()
    step = max(min(_PIECE // (rows * math.prod(shape[1:])), len(blocks) // threads), 1)
    pieces, filled = [blocks[index : index + step] for index in range(0, len(blocks), step)], 0
    # Only this thread touches the tensor, since torch keeps the stream and the grad mode for each thread.
    for values in _in_order(draw_piece, pieces, threads):
        local[filled : filled + len(values)] = torch.from_numpy(values)
        filled += len(values)


def _threads() -> int:
    """This rank's share of the host's cores. torch's count is not enough, since torchrun makes it 1."""
    return min(cores_of_rank(find_place()), _MAX_THREADS)


def _in_order(
    draw: Callable[[range], np.ndarray], pieces: Sequence[range], threads: int
) -> Iterator[np.ndarray]:
    """`map` on several threads, which stay only a little ahead, so that the host never holds the tensor."""
    if min(threads, len(pieces)) == 1:
        yield from map(draw, pieces)
        return
    with ThreadPoolExecutor(threads) as pool:
        ahead: deque[Future[np.ndarray]] = deque()
        for piece in pieces:
            ahead.append(pool.submit(draw, piece))
            if len(ahead) > threads + 1:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)
