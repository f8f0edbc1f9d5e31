"""From the last hidden states to the output that a caller asked a language model for."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from torch import Tensor

from meshwright.config.batches import share
from meshwright.errors import InputError
from meshwright.kernels.choose import Kernels
from meshwright.kernels.cross_entropy import log_probs_of
from meshwright.models.language.stream import Stream
from meshwright.parallel.collectives import gather_over, sum_over
from meshwright.parallel.loss import OutputLayer, cross_entropy_sum, token_log_probs
from meshwright.parallel.tensor import gather_rows
from meshwright.runtime.mesh import Axis, Mesh

Output = Literal["loss_sum", "logprobs", "logits", "hidden"]
NEEDS_TARGETS = ("loss_sum", "logprobs")


def choose_output(output: Any, has_targets: bool) -> Output:
    output = output or ("loss_sum" if has_targets else "logits")
    if output not in get_args(Output) or (output in NEEDS_TARGETS and not has_targets):
        raise InputError(f"output={output!r} must be logits or hidden, or with targets loss_sum or logprobs.")
    return output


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

    @property
    def vocabulary(self) -> range:
        """The rows of the weight that this rank holds."""
        return share(self.vocab_size, self.mesh.tp.size, self.mesh.tp.rank)

    def __call__(
        self, hidden: Tensor, weight: Tensor, stream: Stream, output: Output, bias: Tensor | None = None
    ) -> Tensor:
        """`hidden` is [this rank's places in the stream, hidden]. The `bias` is whole on every rank."""
        mesh = self.mesh
        if output == "hidden":
            return stream.to_rows(gather_over(hidden, mesh.cp))
        if self.scale != 1:
            hidden, bias = hidden * self.scale, None if bias is None else bias * self.scale
        keeps_share = output == "loss_sum" and self.loss_parallel
        if not keeps_share:
            weight = gather_rows(weight, self.vocab_size, mesh.tp)
        elif bias is not None:
            bias = bias[self.vocabulary.start : self.vocabulary.stop]
        layer = OutputLayer(weight, bias, self.cap)
        if output == "logits":
            logits = layer.logits(stream.to_rows(gather_over(hidden, mesh.cp)))
            return (
                logits
                if bias is None
                else logits * stream.to_rows(hidden.new_ones(len(hidden) * mesh.cp.size, 1))
            )
        supervised, targets = stream.indices.supervised, stream.indices.targets
        picked = hidden.index_select(0, supervised)
        if output == "logprobs":
            return self._by_row(token_log_probs(picked, layer, targets, self.kernels), stream)
        axis, first = (mesh.tp, self.vocabulary.start) if keeps_share else (Axis(), 0)
        return sum_over(cross_entropy_sum(picked, layer, targets, self.kernels, axis, first), mesh.cp)

    def of_logits(self, logits: Tensor, stream: Stream, output: Output) -> Tensor:
        """The same for a model that computes its own `logits` [this rank's places, vocabulary]."""
        if output == "logits":
            return stream.to_rows(gather_over(logits, self.mesh.cp))
        picked = logits.index_select(0, stream.indices.supervised)
        values = log_probs_of(picked, stream.indices.targets)
        return self._by_row(values, stream) if output == "logprobs" else sum_over(-values.sum(), self.mesh.cp)

    def _by_row(self, values: Tensor, stream: Stream) -> Tensor:
        """A value for each supervised token, as [rows, seq_len] with zeros elsewhere."""
        places = values.new_zeros(stream.size).index_copy(0, stream.indices.supervised, values)
        return stream.to_rows(gather_over(places, self.mesh.cp))
