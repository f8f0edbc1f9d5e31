"""From the last hidden states to the outputs that a caller asked a language model for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from meshwright.config.batches import share
from meshwright.errors import InputError
from meshwright.kernels.choose import Kernels
from meshwright.kernels.cross_entropy import log_probs_of
from meshwright.models.language.distribution import Distribution, KeptLayer
from meshwright.models.language.request import Request
from meshwright.models.language.stream import Stream
from meshwright.parallel import loss
from meshwright.parallel.collectives import gather_over, sum_over
from meshwright.parallel.loss import OutputLayer
from meshwright.parallel.tensor import gather_rows
from meshwright.runtime.mesh import Axis, Mesh

SCORE = "score.weight"
"""The weight that replaces the output layer in a model that gives scores."""


@dataclass(frozen=True)
class Head:
    """An output layer. Its results are equal on all tp and cp ranks."""

    vocab_size: int
    kernels: Kernels
    mesh: Mesh
    loss_parallel: bool
    scale: float = 1
    cap: float | None = None
    """The logits are multiplied by `scale`, and then softly capped."""
    by_token: bool = False
    kept: list[KeptLayer] = field(default_factory=list, init=False, compare=False)
    """The one copy of the layer that all distributions of a pass share. The provider ends its use."""

    @property
    def vocabulary(self) -> range:
        """The rows of the weight that this rank holds."""
        return share(self.vocab_size, self.mesh.tp.size, self.mesh.tp.rank)

    def __call__(
        self, hidden: Tensor, weight: Tensor, stream: Stream, request: Request, bias: Tensor | None = None
    ) -> dict[str, Any]:
        """`hidden` is [this rank's places in the stream, hidden]. The `bias` is whole on every rank."""
        return self._named(request, lambda name: self._output(name, hidden, weight, bias, stream, request))

    @staticmethod
    def _named(request: Request, output: Callable[[str], Any]) -> dict[str, Any]:
        outputs = {}
        for name in request.outputs:
            outputs[name] = value = output(name)
            if name.endswith("_sum"):
                outputs[name], terms = value
                outputs |= {} if terms is None else {name.replace("_sum", "_by_token"): terms}
        return outputs

    def _sum(
        self, summed: Callable[[loss.ChunkLoss], Tensor], of_chunk: loss.ChunkLoss, stream: Stream, axis: Axis
    ) -> tuple[Tensor, Tensor | None]:
        """The summed loss, and if they are wanted its terms, which the chunks compute anyway."""
        if not self.by_token:
            return sum_over(summed(of_chunk), self.mesh.cp), None
        terms = []

        def noting(logits: Tensor, chunk: slice, wanted: bool) -> tuple[Tensor, Tensor | None]:
            values, gradient = of_chunk.function(logits, chunk, wanted)
            terms.append(values.detach())
            return values, gradient

        total = sum_over(summed(of_chunk._replace(function=noting)), self.mesh.cp)
        return total, self._by_row(sum_over(torch.cat([total.new_empty(0), *terms]), axis), stream)

    def _output(
        self, name: str, hidden: Tensor, weight: Tensor, bias: Tensor | None, stream: Stream, request: Request
    ) -> Any:
        mesh, kernels = self.mesh, self.kernels
        if name == "hidden":
            return stream.to_rows(gather_over(hidden, mesh.cp))
        if name == "scores":
            return stream.to_rows(gather_over(hidden.float() @ weight[0].float(), mesh.cp))
        if self.scale != 1:
            hidden, bias = hidden * self.scale, None if bias is None else bias * self.scale
        axis = mesh.tp if self.loss_parallel and name != "logits" else Axis()
        rows = share(self.vocab_size, axis.size, axis.rank)
        if axis.size < mesh.tp.size:
            weight = gather_rows(weight, self.vocab_size, mesh.tp)
        layer = OutputLayer(weight, None if bias is None else bias[rows.start : rows.stop], self.cap)
        if name == "last_logits":
            logits = layer.logits(stream.last_of_rows(gather_over(hidden, mesh.cp)))
            return gather_rows(logits.T, self.vocab_size, axis).T.clone(memory_format=torch.contiguous_format)
        if name == "logits":
            logits = layer.logits(stream.to_rows(gather_over(hidden, mesh.cp)))
            if bias is None:
                return logits
            return logits * stream.to_rows(hidden.new_ones(len(hidden) * mesh.cp.size, 1))
        picked = hidden.index_select(0, stream.indices.supervised)
        if name == "distribution":
            self.kept[:] = self.kept or [KeptLayer(layer, self.vocab_size, axis)]
            return Distribution(picked, self.vocab_size, self.kept[0])
        if name == "divergence_sum":
            width, of_chunk = self._divergence(request, len(picked), self.vocab_size, axis)
            layer = layer.rows(0, width)
        else:
            of_chunk = loss.cross_entropy_loss(stream.indices.targets, kernels, axis, rows.start)
        if name == "logprobs":
            return self._by_row(-loss.token_losses(picked, layer, of_chunk, kernels, axis), stream)
        return self._sum(
            lambda of: loss.summed_loss(picked, layer, of, kernels, axis), of_chunk, stream, axis
        )

    def of_logits(self, logits: Tensor, stream: Stream, request: Request) -> dict[str, Any]:
        """The same for a model that computes its own `logits` [this rank's places, vocabulary]."""
        return self._named(request, lambda name: self._output_of_logits(name, logits, stream, request))

    def _output_of_logits(self, name: str, logits: Tensor, stream: Stream, request: Request) -> Any:
        if name == "logits":
            return stream.to_rows(gather_over(logits, self.mesh.cp))
        if name == "last_logits":
            return stream.last_of_rows(gather_over(logits, self.mesh.cp))
        picked = logits.index_select(0, stream.indices.supervised)
        if name == "distribution":
            return Distribution(picked, picked.shape[1])
        if name == "divergence_sum":
            width, of_chunk = self._divergence(request, len(picked), picked.shape[1], Axis())
            return self._sum(
                lambda of: loss.summed_loss_of_logits(picked[:, :width], of), of_chunk, stream, Axis()
            )
        values = log_probs_of(picked, stream.indices.targets)
        if name == "logprobs":
            return self._by_row(values, stream)
        terms = self._by_row(-values.detach(), stream) if self.by_token else None
        return sum_over(-values.sum(), self.mesh.cp), terms

    def _divergence(self, request: Request, tokens: int, size: int, axis: Axis) -> tuple[int, loss.ChunkLoss]:
        """How many of this rank's logits are compared, and their loss. Ids of one model are padding."""
        teacher = request.teacher
        if teacher is None or len(teacher.values) != tokens:
            raise InputError("output='divergence_sum' needs as `teacher` the distribution of the same rows.")
        mine = share(size, axis.size, axis.rank)
        mine = mine[: max(teacher.vocab_size - mine.start, 0)]
        logits = teacher.logits(mine, size, axis, self.kernels)
        return len(mine), loss.divergence_loss(
            logits, request.divergence, request.temperature, self.kernels, axis
        )

    def _by_row(self, values: Tensor, stream: Stream) -> Tensor:
        """A value for each supervised token, as [rows, seq_len] with zeros elsewhere."""
        places = values.new_zeros(stream.size).index_copy(0, stream.indices.supervised, values)
        return stream.to_rows(gather_over(places, self.mesh.cp))
