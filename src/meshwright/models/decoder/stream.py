"""A micro-batch as one flat stream of this rank's real tokens. Padding gets no compute.

The indices are worked out on the host, so that the device never has to report a size.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshwright.kernels.attention import Spans
from meshwright.parallel.context import TokenShare, share_size, share_tokens
from meshwright.runtime.mesh import Mesh
from meshwright.runtime.transfer import upload

Rows = Tensor | np.ndarray
"""[rows, seq_len]. A tensor on an accelerator is read back, which makes the host wait."""


class Positions(NamedTuple):
    """What a block needs to know about the tokens of the stream."""

    cos: Tensor
    sin: Tensor
    spans: Spans
    keys: Tensor | None = None
    """Under cp: which of all ranks' keys the spans read."""
    rows: Tensor | None = None
    """For routers: each token's sequence. Padding has the index `row_count`."""
    row_count: int = 0


@dataclass(frozen=True)
class Stream:
    shape: tuple[int, int]
    real: np.ndarray
    """Where the real tokens are in the flattened rows."""
    positions: np.ndarray
    share: TokenShare
    multiple: int
    capacity: int
    """The largest `share.size` that rows of this shape can have."""
    device: torch.device

    def take(self, values: Rows, padding: int) -> np.ndarray:
        """This rank's tokens' entries of `values`."""
        mine = np.full(self.share.size, padding, dtype=np.int64)
        mine[: len(self.share.tokens)] = on_host(values).reshape(-1)[self.real[self.share.tokens]]
        return mine

    def upload(self, array: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(array), self.device)

    @property
    def row_of_token(self) -> np.ndarray:
        return self.take(np.arange(self.shape[0]).repeat(self.shape[1]), self.shape[0])

    @property
    def row_lengths(self) -> np.ndarray:
        return np.bincount(self.real // self.shape[1], minlength=self.shape[0])

    def spans(self) -> Spans:
        longest = max(self.shape[1], self.multiple + 1)  # A row, or the padding.
        return Spans(self.upload(self.share.q_bounds), self.upload(self.share.k_bounds), longest)

    def to_rows(self, all_places: Tensor) -> Tensor:
        """Values for all cp ranks' places, back as [rows, seq_len, ...] with zeros at the padding."""
        rows = all_places.new_zeros(self.shape[0] * self.shape[1], *all_places.shape[1:])
        values = all_places.index_select(0, self.upload(self.share.places))
        return rows.index_copy(0, self.upload(self.real), values).unflatten(0, self.shape)


def on_host(values: Rows) -> np.ndarray:
    return values.cpu().numpy() if isinstance(values, Tensor) else values


def flatten(
    input_ids: Rows, position_ids: Rows | None, mask: Rows | None, mesh: Mesh, device: torch.device
) -> Stream:
    """A document starts at each position 0, and at the first real token of each row."""
    rows, length = input_ids.shape
    is_real = np.ones((rows, length), dtype=bool) if mask is None else on_host(mask) != 0
    counted = is_real.cumsum(1) - 1
    positions = counted if position_ids is None else np.broadcast_to(on_host(position_ids), (rows, length))
    real = np.flatnonzero(is_real)
    starts = np.flatnonzero(((positions == 0) | (counted == 0))[is_real])
    multiple = 16 * mesh.tp.size  # Sequence parallel needs equal shares, and float8 multiples of 16.
    share = share_tokens(np.diff(starts, append=len(real)), mesh.cp, multiple)
    capacity = share_size(rows * length, mesh.cp.size, multiple)
    return Stream((rows, length), real, positions, share, multiple, capacity, device)
