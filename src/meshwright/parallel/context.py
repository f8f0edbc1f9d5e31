"""Context parallel: which tokens of a flat stream of documents each rank takes, and which keys they see.

Each document is cut into 2 × cp pieces, and a rank takes one piece from the front and the matching one
from the back, so that causal work is even for any mix of lengths (the zigzag of arXiv:2407.21783, for each
document). Keys and values are gathered, so attention is the same kernel as without cp.
"""

from dataclasses import dataclass

import numpy as np

from meshwright.runtime.mesh import Axis


@dataclass(frozen=True)
class TokenShare:
    """One rank's share of a stream. Every rank has `size` places, which hold tokens and then padding."""

    size: int
    tokens: np.ndarray
    """The indices, among the stream's real tokens, of those that this rank holds."""
    q_bounds: np.ndarray
    k_bounds: np.ndarray
    keys: np.ndarray | None
    """The places, among all ranks' places joined, that make up the spans' keys. None if they are in order."""
    places: np.ndarray
    """Each token's place among all ranks' places joined."""


def share_size(tokens: int, ranks: int, multiple: int) -> int:
    """How many places each rank has. A rank without tokens gets some, so that it runs every layer."""
    return max(-(-tokens // (ranks * multiple)), 1) * multiple


def share_tokens(
    lengths: np.ndarray, axis: Axis, multiple: int, prefixes: np.ndarray | None = None
) -> TokenShare:
    """Divide documents of these `lengths` among the ranks. Each rank's padding is one more document.

    `prefixes` [documents, 2] holds the start and the length of earlier tokens that a document continues.
    """
    total = int(lengths.sum())
    size = share_size(total, axis.size, multiple)
    if axis.size == 1 and prefixes is None:
        bounds = _bounds(np.append(lengths, size - total))
        return TokenShare(size, np.arange(total), bounds, bounds, None, np.arange(total))

    # Odd tokens go round the ranks from one document to the next, so totals differ by at most one.
    ends = np.cumsum(lengths)[:, None]
    starts, ranks = ends - lengths[:, None], np.arange(axis.size)
    quota = (ends - ranks - 1) // axis.size - (starts - ranks - 1) // axis.size  # [documents, ranks]
    front = quota // 2 if axis.size > 1 else quota
    back = quota - front
    piece_sizes = np.stack([front, back], axis=1)  # [documents, 2, ranks]
    piece_starts = np.stack([starts + front.cumsum(1) - front, ends - back.cumsum(1)], axis=1)

    places = np.empty(total, dtype=np.int64)
    held = [ranges(piece_starts[..., r].ravel(), piece_sizes[..., r].ravel()) for r in range(axis.size)]
    for rank, tokens in enumerate(held):
        places[tokens] = rank * size + np.arange(len(tokens))

    # A piece sees two runs of keys: its document's prefix, and the document up to the piece's end.
    sizes, own = piece_sizes[..., axis.rank].ravel(), starts.repeat(2)
    before = np.zeros((len(own), 2), np.int64) if prefixes is None else prefixes.repeat(2, axis=0)
    key_starts = np.stack([before[:, 0], own], axis=1)
    key_sizes = np.stack([before[:, 1], piece_starts[..., axis.rank].ravel() + sizes - own], axis=1)
    key_sizes[sizes == 0] = 0
    padding = np.arange(len(held[axis.rank]), size)
    return TokenShare(
        size,
        held[axis.rank],
        _bounds(np.append(sizes, len(padding))),
        _bounds(np.append(key_sizes.sum(1), len(padding))),
        np.concatenate([places[ranges(key_starts.ravel(), key_sizes.ravel())], axis.rank * size + padding]),
        places,
    )


def _bounds(sizes: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(sizes[sizes > 0])).astype(np.int32)


def ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The runs `start, start + 1, ...` one after another."""
    return np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
