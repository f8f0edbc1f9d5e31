"""A frozen model's next-token distributions, kept small: its last hidden states and its output layer."""

from collections.abc import Callable

from torch import Tensor

from meshwright.kernels.choose import Kernels
from meshwright.parallel.loss import OutputLayer
from meshwright.parallel.tensor import gather_rows
from meshwright.runtime.mesh import Axis
from meshwright.runtime.private import map_tensors


class KeptLayer:
    """A copy of an output layer whose vocabulary is split over `axis`. FSDP frees the original."""

    def __init__(self, layer: OutputLayer, vocab_size: int, axis: Axis) -> None:
        self._layer: OutputLayer = map_tensors(lambda tensor: tensor.detach().clone(), layer)
        self._split = vocab_size, axis
        self._shares: dict[range, OutputLayer] = {}

    def share(self, rows: range, vocab_size: int, axis: Axis) -> OutputLayer:
        """These `rows`, for a student whose `vocab_size` is split over `axis`. A collective call."""
        if (vocab_size, axis.size) == (self._split[0], self._split[1].size):
            return self._layer
        if rows not in self._shares:
            weight, bias, cap = self._layer
            if bias is not None:
                bias = gather_rows(bias[:, None], *self._split)[:, 0]
            whole = OutputLayer(gather_rows(weight, *self._split), bias, cap)
            self._shares[rows] = map_tensors(Tensor.clone, whole.rows(rows.start, rows.stop))
        return self._shares[rows]


class Distribution:
    """It covers this rank's tokens that have a target. A task hands it on as another call's `teacher`."""

    def __init__(self, values: Tensor, vocab_size: int, layer: KeptLayer | None = None) -> None:
        """Without a `layer`, the `values` are the logits themselves."""
        self.values, self.vocab_size, self._layer = values.detach(), vocab_size, layer

    def logits(self, rows: range, vocab_size: int, axis: Axis, kernels: Kernels) -> Callable[[slice], Tensor]:
        """A function from a chunk of the tokens to new logits. `KeptLayer.share` explains the arguments."""
        if self._layer is None:
            return lambda chunk: self.values[chunk, rows.start : rows.stop].clone()
        layer = self._layer.share(rows, vocab_size, axis)
        return lambda chunk: layer.logits(self.values[chunk], lambda x, weight: kernels.matmul(x, weight.T))
