"""Expert parallel: tokens travel to the ranks that hold their experts, and back (arXiv:2006.16668)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshwright.parallel.collectives import Pending, exchange_over, start_exchange
from meshwright.parallel.context import ranges
from meshwright.runtime.mesh import Axis
from meshwright.runtime.transfer import Download, upload


class Order(NamedTuple):
    """A permutation of rows."""

    sources: Tensor
    """For each place, the row that goes there."""
    places: Tensor
    """For each row, its place."""

    def apply(self, x: Tensor, copies: int = 1) -> Tensor:
        """Permute `x`, as if each of its rows were first repeated `copies` times."""
        return _Permute.apply(x, self.sources, self.places, copies)

    def undo(self, x: Tensor) -> Tensor:
        return _Permute.apply(x, self.places, self.sources, 1)


def sort_by_expert(choices: Tensor, chosen: Tensor) -> tuple[Order, Tensor]:
    """The order that sorts `choices` [tokens, k] by expert, and how often each expert was chosen.

    `chosen` [tokens, experts] is 1 for each choice, so running counts find the places. A sort would take a
    dozen launches, and `bincount` a read.
    """
    so_far = chosen.T.cumsum(1, dtype=torch.int64)
    counts = so_far[:, -1].clone()
    places = (so_far.T.gather(1, choices) + (counts.cumsum(0) - counts)[choices]).flatten() - 1
    sources = torch.empty_like(places).index_put_([places], torch.arange(len(places), device=places.device))
    return Order(sources, places), counts


@dataclass(frozen=True)
class Exchange:
    """How many rows each rank sends to each expert in one layer. The counts are on the host."""

    axis: Axis
    send: list[int]
    arriving: np.ndarray
    """[ranks, this rank's experts]: the rows that each sender has for each expert."""

    @classmethod
    def agree(cls, counts: Tensor, axis: Axis) -> "Exchange":
        """Exchange each rank's `counts` of rows by expert. This is the layer's one blocking read."""
        outgoing = counts.view(axis.size, -1)
        incoming = exchange_over(outgoing, axis, [1] * axis.size, [1] * axis.size)
        leaving, arriving = (np.array(t.tolist()) for t in Download([outgoing, incoming]).wait())
        return cls(axis, leaving.sum(1).tolist(), arriving)

    @property
    def receive(self) -> list[int]:
        return self.arriving.sum(1).tolist()

    @property
    def counts(self) -> np.ndarray:
        """The rows that each of this rank's experts gets."""
        return self.arriving.sum(0)

    def dispatch(self, rows: Tensor) -> Pending:
        return start_exchange(rows, self.axis, self.send, self.receive)

    def send_back(self, rows: Tensor) -> Pending:
        return start_exchange(rows, self.axis, self.receive, self.send)

    def order_by_expert(self, device: torch.device) -> Order:
        """Rows arrive sorted by sender first, and the experts want them sorted by expert."""
        sources, places = _transposing(self.arriving), _transposing(self.arriving.T)
        return Order(upload(torch.from_numpy(sources), device), upload(torch.from_numpy(places), device))


def _transposing(sizes: np.ndarray) -> np.ndarray:
    """The indices that reorder a table of runs with these sizes from row-major to column-major."""
    starts = sizes.cumsum().reshape(sizes.shape) - sizes
    return ranges(starts.T.ravel(), sizes.T.ravel())


class _Permute(torch.autograd.Function):
    """Backward is a gather too, and not the atomic adds that indexing would use."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(places)
        ctx.copies = copies
        return x.index_select(0, sources if copies == 1 else sources // copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        grad = grad.index_select(0, ctx.saved_tensors[0])
        return grad if ctx.copies == 1 else grad.unflatten(0, (-1, ctx.copies)).sum(1), None, None, None
