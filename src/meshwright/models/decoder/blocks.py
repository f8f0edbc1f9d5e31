"""The decoder's two kinds of block. Each returns the residual stream, and its routing if it has experts.

A block's `traced_parts` are compiled and recomputed one by one, where its `forward` as a whole must not be.
"""

from torch import Tensor, nn

from meshwright.models.decoder.experts import Routed, SparseFeedForward
from meshwright.models.decoder.layers import (
    Attention,
    FeedForward,
    KeyValues,
    LayerContext,
    Positions,
    RMSNorm,
)
from meshwright.models.language.balancing import Routing
from meshwright.models.spec.architecture import Architecture
from meshwright.parallel.blocks import Part
from meshwright.parallel.collectives import Pending
from meshwright.parallel.expert import Exchange, Order
from meshwright.parallel.late_gradient import LateGradient
from meshwright.parallel.tensor import add_bias


class Block(nn.Module):
    edits_in_place = False
    """Selective recomputation need not copy the results that it keeps."""

    def __init__(self, arch: Architecture, layer: int, context: LayerContext) -> None:
        super().__init__()
        self.context = context
        self.input_layernorm = RMSNorm(arch.hidden_size, arch.norm_eps, context.kernels)
        self.self_attn = Attention(arch, layer, context)
        self.post_attention_layernorm = RMSNorm(arch.hidden_size, arch.norm_eps, context.kernels)

    @property
    def _attends_apart(self) -> bool:
        """Whether attention is its own graph. In a larger one, Inductor undoes the overlaps of tp and cp."""
        return self.context.mesh.sequence.size > 1

    def attend(self, x: Tensor, at: Positions, cache: KeyValues | None) -> Tensor:
        return self.self_attn(self.input_layernorm(x), at, cache)


class DenseBlock(Block):
    def __init__(self, arch: Architecture, layer: int, context: LayerContext) -> None:
        super().__init__(arch, layer, context)
        self.mlp = FeedForward(arch, context)

    def traced_parts(self, recompute: str) -> list[Part]:
        # Only in one graph does full recomputation leave out the last product and its collective.
        is_cut = self._attends_apart and recompute != "full"
        return [(self, "attend"), (self, "feed")] if is_cut else [(self, "forward")]

    def forward(self, x: Tensor, at: Positions, cache: KeyValues | None = None) -> tuple[Tensor, None]:
        leaving = self.context.tp.leave(self.attend(x, at, cache))
        late = self.context.defer_gradient(self.mlp.down_proj, at.tokens)
        return self.feed(x, leaving.wait(), at, late), None

    def feed(self, x: Tensor, attended: Tensor, at: Positions, late: LateGradient | None) -> Tensor:
        x = x + add_bias(attended, self.self_attn.o_proj)
        return x + self.mlp(self.post_attention_layernorm(x), at, late)


class SparseBlock(Block):
    def __init__(self, arch: Architecture, layer: int, context: LayerContext, biased: bool) -> None:
        super().__init__(arch, layer, context)
        self.mlp = SparseFeedForward(arch, context, biased)

    def traced_parts(self, recompute: str) -> list[Part]:
        """Between these parts tokens are exchanged and FSDP gathers the experts, which cannot be traced."""
        if self.context.mesh.stage.size == 1:
            return [(self, "forward")]
        first = ["attend", "route"] if self._attends_apart else ["attend_and_route"]
        return [
            *((self, method) for method in first),
            (self.mlp.experts, "compute"),
            (self.mlp, "weigh"),
            (self, "combine"),
        ]

    def forward(self, x: Tensor, at: Positions, cache: KeyValues | None = None) -> tuple[Tensor, Routing]:
        x, rows, routed = self.attend_and_route(x, at, cache)
        ep = self.context.mesh.ep
        exchange = Exchange.agree(routed.counts, ep) if ep.size > 1 else None
        rows = self.mlp.experts(rows, routed.counts, exchange)
        returning = Pending(rows) if exchange is None else exchange.send_back(rows)
        weights, routing = self.mlp.weigh(routed, at)
        return self.combine(x, returning.wait(), weights, routed.order), routing

    def attend_and_route(
        self, x: Tensor, at: Positions, cache: KeyValues | None
    ) -> tuple[Tensor, Tensor, Routed]:
        return self.route(x, self.context.tp.leave(self.attend(x, at, cache)).wait())

    def route(self, x: Tensor, attended: Tensor) -> tuple[Tensor, Tensor, Routed]:
        x = x + add_bias(attended, self.self_attn.o_proj)
        return x, *self.mlp.route(self.post_attention_layernorm(x))

    def combine(self, x: Tensor, rows: Tensor, weights: Tensor, order: Order) -> Tensor:
        return x + self.mlp.combine(rows, weights, order)


def make_block(arch: Architecture, layer: int, context: LayerContext, biased: bool) -> Block:
    if layer in arch.sparse_layers:
        return SparseBlock(arch, layer, context, biased)
    return DenseBlock(arch, layer, context)
