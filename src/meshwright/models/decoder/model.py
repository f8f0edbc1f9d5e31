"""The decoder, or one stage of it, under Transformers' names."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshwright.kernels.attention import Spans
from meshwright.models.decoder.blocks import Block, make_block
from meshwright.models.decoder.layers import KeyValues, LayerContext, Positions, RMSNorm
from meshwright.models.decoder.rope import frequencies
from meshwright.models.language.balancing import Balancer, Balancing
from meshwright.models.language.head import SCORE, Head
from meshwright.models.language.request import Request
from meshwright.models.language.stream import IdArray, Stream
from meshwright.models.lora.tokens import has_trained_rows, looked_up, output_weight
from meshwright.models.provider import Stage
from meshwright.models.spec.architecture import Architecture
from meshwright.parallel.splits import split_parameter
from meshwright.parallel.tensor import embed_share
from meshwright.runtime.transfer import upload


class Body(nn.Module):
    def __init__(self, blocks: dict[str, Block]) -> None:
        super().__init__()
        self.embed_tokens: nn.Embedding
        self.norm: RMSNorm
        self.layers: Any = nn.ModuleDict(blocks)


class Decoder(nn.Module):
    """One stage. With tied embeddings the last one holds `model.embed_tokens`, and has no `lm_head`."""

    adaptable = ("*_proj",)
    """The layers whose adapters `forward` applies."""

    def __init__(
        self,
        arch: Architecture,
        stage: Stage,
        layers: range,
        context: LayerContext,
        head: Head,
        balancing: Balancing,
        scores: bool = False,
    ) -> None:
        super().__init__()
        self.arch, self.stage, self.context, self.language_head = arch, stage, context, head
        self.gives_scores, self.always_trained = scores, [SCORE] if scores else []
        self.frequencies, self.rope_scale = frequencies(arch.rope, arch.head_dim)
        biased = balancing.bias_rate is not None
        self.model = Body({str(layer): make_block(arch, layer, context, biased) for layer in layers})
        routers = {n: self.model.layers[str(n)].mlp.gate for n in layers if n in arch.sparse_layers}
        self.balancer, self.has_experts = Balancer(balancing, routers, context.mesh.sequence), bool(routers)
        if stage.is_first or (stage.is_last and arch.tied and not scores):
            self.model.embed_tokens = nn.Embedding(arch.vocab_size, arch.hidden_size)
        if stage.is_last:
            self.model.norm = RMSNorm(arch.hidden_size, arch.norm_eps, context.kernels)
            if scores:
                self.score = nn.Linear(arch.hidden_size, 1, bias=False)
            elif not arch.tied:
                self.lm_head = nn.Linear(arch.hidden_size, arch.vocab_size, bias=False)

    def split(self) -> None:
        for table in (self.get_input_embeddings(), self.get_output_embeddings()):
            if table is not None:
                split_parameter(table, "weight", 0, self.context.mesh.tp)
        for block in self.model.layers.values():
            block.self_attn.split()
            block.mlp.split()

    def forward(
        self,
        x: Tensor | None = None,
        aux: Tensor | None = None,
        *,
        stream: Stream,
        request: Request,
        input_ids: IdArray,
        position_ids: IdArray | None = None,
        attention_mask: IdArray | None = None,
        targets: IdArray | None = None,
    ) -> Any:
        """`x` and `aux` come from the stage before. The rows are read through their `stream`."""
        tp = self.context.tp
        ways = tp.axis.size if tp.splits_tokens else 1
        x = self._embed(stream.indices.ids) if x is None else x[: stream.size // ways]
        at = self._positions(stream, x.dtype)
        routings = []
        for block in self.model.layers.values():
            x, routing = block(x, at)
            routings += [] if routing is None else [routing]
        aux = self.balancer.observe(routings, stream.indices.row_lengths, aux, self.training)
        if not self.stage.is_last:  # A pipeline sends tensors of one shape.
            x = F.pad(x, (0, 0, 0, stream.capacity // ways - len(x)))
            return x if aux is None else (x, aux)

        outputs = self.language_head(
            tp.enter(self.model.norm(x)).wait(), self._output_weight, stream, request
        )
        if aux is not None:
            outputs["aux_loss"] = self.balancer.aux_loss(aux.view(stream.given_shape[:-1]))
        return outputs

    def get_input_embeddings(self) -> Any:
        return getattr(self.model, "embed_tokens", None)

    def get_output_embeddings(self) -> Any:
        return getattr(self, "lm_head", None)

    def _embed(self, ids: Tensor) -> Tensor:
        table, tp = self.model.embed_tokens, self.context.tp
        if tp.axis.size == 1:
            x = F.embedding(ids, table.weight, self.arch.pad_id)
        else:
            x = embed_share(ids, table.weight, self.language_head.vocabulary.start, self.arch.pad_id)
        if has_trained_rows(table):
            x = x + looked_up(table, ids) * (tp.axis.rank == 0)
        return tp.leave(x).wait()

    def _positions(self, stream: Stream, dtype: torch.dtype) -> Positions:
        indices = stream.indices
        cos, sin = self._rotation(indices.positions, dtype)
        spans = Spans(indices.q_bounds, indices.k_bounds, stream.longest)
        if not self.has_experts:
            return Positions(cos, sin, spans, indices.keys)
        rows = self.context.tp.own_tokens(indices.rows).clone()
        in_row = torch.arange(stream.shape[0], device=rows.device)[:, None] == rows
        return Positions(cos, sin, spans, indices.keys, rows, in_row.float())

    def _rotation(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        self.frequencies = upload(self.frequencies, positions.device)
        angles = positions[:, None, None].float() * self.frequencies
        return (angles.cos() * self.rope_scale).to(dtype), (angles.sin() * self.rope_scale).to(dtype)

    @property
    def _output_weight(self) -> Tensor:
        if self.gives_scores:
            return self.score.weight
        table = self.model.embed_tokens if self.arch.tied else self.lm_head
        return output_weight(table, self.language_head.vocabulary.start)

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
