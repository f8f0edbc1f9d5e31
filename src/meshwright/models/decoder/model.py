"""The decoder, or one stage of it, under Transformers' names."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshwright.config.batches import share
from meshwright.errors import InputError
from meshwright.kernels.attention import Spans
from meshwright.models.decoder.blocks import Block, make_block
from meshwright.models.decoder.experts import Routing, balancing_loss
from meshwright.models.decoder.layers import KeyValues, RMSNorm, Setting
from meshwright.models.decoder.rope import frequencies
from meshwright.models.decoder.stream import Positions, Rows, Stream, on_host
from meshwright.models.provider import Stage
from meshwright.models.spec.architecture import Architecture
from meshwright.parallel.collectives import gather_over, sum_over
from meshwright.parallel.loss import cross_entropy_sum, token_log_probs
from meshwright.parallel.splits import split_parameter
from meshwright.parallel.tensor import embed_share, gather_rows
from meshwright.runtime.mesh import Axis
from meshwright.runtime.transfer import upload


class Body(nn.Module):
    def __init__(self, blocks: dict[str, Block]) -> None:
        super().__init__()
        self.embed_tokens: nn.Embedding
        self.norm: RMSNorm
        self.layers: Any = nn.ModuleDict(blocks)


class Decoder(nn.Module):
    """With tied embeddings there is no `lm_head`: the last stage holds `model.embed_tokens` too."""

    adaptable = ("*_proj",)
    """The layers whose adapters `forward` applies."""

    def __init__(
        self,
        arch: Architecture,
        stage: Stage,
        layers: range,
        setting: Setting,
        balancing: str,
        loss_parallel: bool,
    ) -> None:
        super().__init__()
        self.arch, self.stage, self.setting, self.loss_parallel = arch, stage, setting, loss_parallel
        self.has_aux_loss = bool(arch.experts) and balancing == "aux_loss" and arch.aux_loss_coef > 0
        self.frequencies, self.rope_scale = frequencies(arch.rope, arch.head_dim)
        self.vocabulary = share(arch.vocab_size, setting.mesh.tp.size, setting.mesh.tp.rank)
        self.sparse_layers = [layer for layer in layers if layer in arch.sparse_layers]
        self.load: Tensor | None = None
        """[this stage's sparse layers, experts]: how often this rank's tokens chose each, since last read."""
        biased = balancing == "bias"
        self.model = Body({str(layer): make_block(arch, layer, setting, biased) for layer in layers})
        if stage.is_first or (stage.is_last and arch.tied):
            self.model.embed_tokens = nn.Embedding(arch.vocab_size, arch.hidden_size)
        if stage.is_last:
            self.model.norm = RMSNorm(arch.hidden_size, arch.norm_eps, setting.kernels)
            if not arch.tied:
                self.lm_head = nn.Linear(arch.hidden_size, arch.vocab_size, bias=False)

    def split(self) -> None:
        for table in (getattr(self.model, "embed_tokens", None), getattr(self, "lm_head", None)):
            if table is not None:
                split_parameter(table, "weight", 0, self.setting.mesh.tp)
        for block in self.model.layers.values():
            block.self_attn.split()
            block.mlp.split()

    def forward(
        self,
        x: Tensor | None = None,
        aux: Tensor | None = None,
        *,
        input_ids: Rows,
        position_ids: Rows | None = None,
        attention_mask: Rows | None = None,
        targets: Rows | None = None,
        output: Literal["loss_sum", "logprobs", "logits", "hidden"] | None = None,
        stream: Stream | None = None,
    ) -> Any:
        """`x` and `aux` come from the stage before. `targets[t]` is what position t must predict, or -100.
        The trainer also gives the `stream` of these inputs, so that each stage need not work it out again.

        The last stage returns a dict, equal on all tp and cp ranks, that holds `output` (by default
        `loss_sum` if there are targets and otherwise `logits`), and with experts `aux_loss` for each row.
        """
        anchor, tp = next(self.parameters()), self.setting.tp
        if stream is None:
            targets = None if output in ("logits", "hidden") else targets
            inputs = on_host(input_ids, position_ids, attention_mask, targets)
            stream = Stream(inputs, self.arch.vocab_size, self.setting.mesh, anchor.device)
        ways = tp.axis.size if tp.splits_tokens else 1
        x = self._embed(stream.indices.ids) if x is None else x[: stream.size // ways]
        at = self._positions(stream, x.dtype)
        routings = []
        for block in self.model.layers.values():
            x, routing = block(x, at)
            routings += [] if routing is None else [routing]
        if routings:
            aux = self._balance(Routing(*map(torch.stack, zip(*routings, strict=True))), stream, aux)
        if not self.stage.is_last:  # A pipeline sends tensors of one shape.
            x = F.pad(x, (0, 0, 0, stream.capacity // ways - len(x)))
            return x if aux is None else (x, aux)

        output = output or ("logits" if targets is None else "loss_sum")
        outputs: dict[str, Tensor] = {output: self._head(tp.enter(self.model.norm(x)).wait(), stream, output)}
        if aux is not None:
            mean_over_layers = self.arch.aux_loss_coef / len(self.arch.sparse_layers)
            outputs["aux_loss"] = sum_over(aux, self.setting.mesh.sequence) * mean_over_layers
        return outputs

    def _embed(self, ids: Tensor) -> Tensor:
        if self.setting.tp.axis.size == 1:
            return F.embedding(ids, self.model.embed_tokens.weight, self.arch.pad_id)
        partial = embed_share(ids, self.model.embed_tokens.weight, self.vocabulary.start, self.arch.pad_id)
        return self.setting.tp.leave(partial).wait()

    def _positions(self, stream: Stream, dtype: torch.dtype) -> Positions:
        indices = stream.indices
        cos, sin = self._rotation(indices.positions, dtype)
        spans = Spans(indices.q_bounds, indices.k_bounds, stream.longest)
        if not self.sparse_layers:
            return Positions(cos, sin, spans, indices.keys)
        rows = self.setting.tp.own_tokens(indices.rows).clone()
        in_row = torch.arange(stream.shape[0], device=rows.device)[:, None] == rows
        return Positions(cos, sin, spans, indices.keys, rows, in_row.float())

    def _rotation(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        self.frequencies = upload(self.frequencies, positions.device)
        angles = positions[:, None, None].float() * self.frequencies
        return (angles.cos() * self.rope_scale).to(dtype), (angles.sin() * self.rope_scale).to(dtype)

    def _balance(self, routing: Routing, stream: Stream, aux: Tensor | None) -> Tensor | None:
        if self.training:
            load = routing.counts.sum(1).long()
            self.load = load if self.load is None else self.load + load
        if not self.has_aux_loss:
            return None
        loss = balancing_loss(routing, stream.indices.row_lengths, self.setting.mesh.sequence)
        return loss if aux is None else aux + loss

    @property
    def _output_weight(self) -> Tensor:
        return (self.model.embed_tokens if self.arch.tied else self.lm_head).weight

    def _head(self, hidden: Tensor, stream: Stream, output: str) -> Tensor:
        kernels, mesh, weight = self.setting.kernels, self.setting.mesh, self._output_weight
        if output == "hidden":
            return stream.to_rows(gather_over(hidden, mesh.cp))
        keeps_share = output == "loss_sum" and self.loss_parallel
        if not keeps_share:
            weight = gather_rows(weight, self.arch.vocab_size, mesh.tp)
        if output == "logits":
            return F.linear(stream.to_rows(gather_over(hidden, mesh.cp)), weight)
        ids, supervised = stream.indices.targets, stream.indices.supervised
        if ids is None or supervised is None or output not in ("loss_sum", "logprobs"):
            raise InputError(
                f"output={output!r} must be logits or hidden, or with targets loss_sum or logprobs."
            )
        picked = hidden.index_select(0, supervised)
        if output == "logprobs":
            values = token_log_probs(picked, weight, ids, kernels)
            return stream.to_rows(
                gather_over(values.new_zeros(len(hidden)).index_copy(0, supervised, values), mesh.cp)
            )
        axis, first = (mesh.tp, self.vocabulary.start) if keeps_share else (Axis(), 0)
        return sum_over(cross_entropy_sum(picked, weight, ids, kernels, axis, first), mesh.cp)

    def next_logits(self, ids: Tensor, cache: list[KeyValues]) -> Tensor:
        """Generation in one process: append `ids` to the text that `cache` holds, which starts as `[]`."""
        if not cache:
            cache += [KeyValues() for _ in self.model.layers]
        past, total = cache[0].length, cache[0].length + len(ids)
        x = self.model.embed_tokens(ids)
        cos, sin = self._rotation(torch.arange(past, total, device=x.device), x.dtype)
        q, k = (torch.tensor([0, size], dtype=torch.int32, device=x.device) for size in (len(ids), total))
        at = Positions(
            cos, sin, Spans(q, k, total), rows=torch.zeros_like(ids), in_row=x.new_ones(1, len(ids)).float()
        )
        for block, layer_cache in zip(self.model.layers.values(), cache, strict=True):
            x, _ = block(x, at, layer_cache)
        return F.linear(self.model.norm(x[-1]), self._output_weight)
