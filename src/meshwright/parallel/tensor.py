"""Tensor parallel: a column-split layer feeds a row-split one, and one sum follows (arXiv:1909.08053)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshwright.config.batches import share
from meshwright.kernels.nf4 import quantized_product
from meshwright.kernels.products import linear_plus
from meshwright.parallel.collectives import (
    Pending,
    gather_over,
    start_gather,
    start_scatter_sum,
    start_sum,
    sum_over,
)
from meshwright.parallel.splits import split_parameter
from meshwright.runtime.mesh import Axis


@dataclass(frozen=True)
class TensorParallel:
    """How the residual stream `[tokens, hidden]` enters and leaves a split layer."""

    axis: Axis
    splits_tokens: bool
    """Sequence parallel: between split layers each rank holds only its share of the tokens."""

    def enter(self, x: Tensor) -> Pending:
        return start_gather(x, self.axis) if self.splits_tokens else Pending(x)

    def leave(self, partial: Tensor) -> Pending:
        return (start_scatter_sum if self.splits_tokens else start_sum)(partial, self.axis)

    def own_tokens(self, x: Tensor) -> Tensor:
        """This rank's share of a tensor over all tokens."""
        return x if self.axis.size == 1 else x.chunk(self.axis.size)[self.axis.rank]


def layer_product(
    layer: nn.Module, x: Tensor, weight: Tensor, linear: Callable[[Tensor, Tensor], Tensor] = F.linear
) -> Tensor:
    """A linear layer's output without its bias.

    A layer can add a term of its own, as an adapter does, by defining `added_term(x)`. Its `output_side` and
    `input_side` then name the term's weights that are cut along with its outputs and with its inputs.
    """
    added_term = getattr(layer, "added_term", None)
    extra = None if added_term is None else added_term(x)
    if (out := quantized_product(layer, "weight", x, getattr(layer, "transposed", False), extra)) is not None:
        return out
    if extra is None:
        return linear(x, weight)
    return linear_plus(x, weight, extra) if linear is F.linear else linear(x, weight) + extra


def split_columns(layer: nn.Linear, axis: Axis, multiple: int = 1) -> None:
    """Each rank computes its share of the output features, in units of `multiple` (a head's size)."""
    for name in ("weight", "bias", *getattr(layer, "output_side", ())):
        if name in dict(layer.named_parameters()):
            split_parameter(layer, name, 0, axis, multiple)


def split_row_weights(layer: nn.Linear, axis: Axis, multiple: int = 1) -> None:
    """Like `split_rows`, for a caller that sums the ranks' results itself."""
    for name in ("weight", *getattr(layer, "input_side", ())):
        split_parameter(layer, name, 1, axis, multiple)


def split_rows(layer: nn.Linear, axis: Axis, multiple: int = 1) -> None:
    """Each rank takes its share of the input features, as `split_columns` made them, and all get the sum."""
    split_row_weights(layer, axis, multiple)

    def forward(x: Tensor) -> Tensor:
        return add_bias(sum_over(layer_product(layer, x, layer.weight), axis), layer)

    layer.forward = forward  # type: ignore[method-assign, assignment]


def add_bias(out: Tensor, layer: Any) -> Tensor:
    return out if layer.bias is None else out + layer.bias


def embed_share(ids: Tensor, weight: Tensor, first: int, pad_id: int | None) -> Tensor:
    """Look up the ids that fall in this rank's rows of the vocabulary; the others give zeros."""
    local = ids - first
    foreign = (local < 0) | (local >= len(weight))
    pad = pad_id - first if pad_id is not None and 0 <= pad_id - first < len(weight) else None
    return F.embedding(local.masked_fill(foreign, 0), weight, pad).masked_fill(foreign[:, None], 0)


def gather_rows(part: Tensor, rows: int, axis: Axis) -> Tensor:
    """The whole of a matrix whose `rows` were split, evenly or not."""
    if axis.size == 1:
        return part
    most = -(-rows // axis.size)
    padded = gather_over(F.pad(part, (0, 0, 0, most - len(part))), axis)
    if rows % axis.size == 0:
        return padded
    parts = padded.split(most)
    return torch.cat([parts[rank][: len(share(rows, axis.size, rank))] for rank in range(axis.size)])
