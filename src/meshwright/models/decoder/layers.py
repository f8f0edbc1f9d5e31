"""Attention and the feed-forward layer, on `[tokens, hidden]`.

Each works on whatever share of its weights it holds, so one process and tensor parallel run the same code.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from meshwright.kernels.attention import Spans
from meshwright.kernels.choose import Kernels
from meshwright.models.spec.architecture import Architecture
from meshwright.parallel.collectives import start_gather
from meshwright.parallel.late_gradient import LateGradient
from meshwright.parallel.tensor import (
    TensorParallel,
    add_bias,
    layer_product,
    split_columns,
    split_row_weights,
)
from meshwright.runtime.mesh import Mesh


class Positions(NamedTuple):
    """What a block needs to know about the tokens of the stream."""

    cos: Tensor
    sin: Tensor
    spans: Spans
    keys: Tensor | None = None
    """Under cp, or with a shared prompt: which of all ranks' keys the spans read."""
    rows: Tensor | None = None
    """For routers: the sequence of each token that this rank routes. Padding has the one after the last."""
    in_row: Tensor | None = None
    """[rows, those tokens]: 1 where a token is in a row."""

    @property
    def tokens(self) -> int:
        return self.cos.shape[0]


@dataclass(frozen=True)
class LayerContext:
    """The kernels and parallel groups that a layer uses."""

    kernels: Kernels
    mesh: Mesh
    tp: TensorParallel
    float8_linear: Callable[[Tensor, Tensor], Tensor] | None = None
    """The product of the blocks' projections, if they run in float8."""

    def defer_gradient(self, layer: nn.Linear, tokens: int) -> LateGradient | None:
        """Under `tp`, have backward compute the layer's weight gradient when it is back at this call.

        Called between a collective's start and its `wait`, it makes that product overlap the adjoint.
        """
        if self.tp.axis.size == 1 or self.float8_linear is not None:  # torchao computes both gradients.
            return None
        return LateGradient.of(layer.weight, tokens, self._weight_gradient)

    def product(self, x: Tensor, layer: nn.Linear, late: LateGradient | None) -> Tensor:
        """The layer's output, with its adapter and without its bias.

        Projections are not fused: backward would keep a joined copy of weights that FSDP has freed.
        """
        weight = layer.weight if late is None else layer.weight.detach()
        out = layer_product(layer, x, weight, self.float8_linear or self.kernels.linear)
        return out if late is None else late.attach(out, x)

    def _weight_gradient(self, grad: Tensor, x: Tensor) -> Tensor:
        return self.kernels.matmul(grad.T, x)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float, kernels: Kernels) -> None:
        super().__init__()
        self.weight, self.eps, self.kernel = nn.Parameter(torch.empty(size)), eps, kernels.rms_norm

    def forward(self, x: Tensor) -> Tensor:
        return self.kernel(x, self.weight, self.eps)


@dataclass
class KeyValues:
    """One layer's keys and values so far, for generation."""

    tensors: list[Tensor] = field(default_factory=list)
    length: int = 0

    def extend(self, k: Tensor, v: Tensor) -> list[Tensor]:
        start, self.length = self.length, self.length + len(k)
        if not self.tensors or self.length > len(self.tensors[0]):  # Doubling keeps the copying linear.
            old = self.tensors or [k[:0], v[:0]]
            self.tensors = [torch.cat([t, t.new_empty(self.length, *t.shape[1:])]) for t in old]
        self.tensors[0][start : self.length], self.tensors[1][start : self.length] = k, v
        return [tensor[: self.length] for tensor in self.tensors]


class Attention(nn.Module):
    def __init__(self, arch: Architecture, layer: int, context: LayerContext) -> None:
        super().__init__()
        self.context, self.head_dim, self.window = context, arch.head_dim, arch.windows[layer]
        self.q_proj = nn.Linear(arch.hidden_size, arch.heads * arch.head_dim, arch.qkv_bias)
        self.k_proj = nn.Linear(arch.hidden_size, arch.kv_heads * arch.head_dim, arch.qkv_bias)
        self.v_proj = nn.Linear(arch.hidden_size, arch.kv_heads * arch.head_dim, arch.qkv_bias)
        self.o_proj = nn.Linear(arch.heads * arch.head_dim, arch.hidden_size, arch.output_bias)
        self.q_norm = (
            RMSNorm(arch.head_dim, arch.norm_eps, context.kernels) if arch.qk_norm else nn.Identity()
        )
        self.k_norm = (
            RMSNorm(arch.head_dim, arch.norm_eps, context.kernels) if arch.qk_norm else nn.Identity()
        )
        self.kv_of_head: list[int] | None = None

    def split(self) -> None:
        tp = self.context.tp.axis
        heads, kv_heads = (len(layer.weight) // self.head_dim for layer in (self.q_proj, self.k_proj))
        split_columns(self.q_proj, tp, self.head_dim)
        split_row_weights(self.o_proj, tp, self.head_dim)
        if kv_heads % tp.size == 0:
            split_columns(self.k_proj, tp, self.head_dim)
            split_columns(self.v_proj, tp, self.head_dim)
            return
        # Ranks share key heads, so each keeps them all and picks those that its query heads read.
        mine = [(tp.rank * heads // tp.size + head) * kv_heads // heads for head in range(heads // tp.size)]
        self.kv_of_head = mine[:1] if mine[0] == mine[-1] else mine

    def forward(self, x: Tensor, at: Positions, cache: KeyValues | None = None) -> Tensor:
        """Return this rank's part of a sum over `tp`, without `o_proj`'s bias."""
        context, kernels = self.context, self.context.kernels
        entering = context.tp.enter(x)
        layers = self.q_proj, self.k_proj, self.v_proj, self.o_proj
        late_q, late_k, late_v, late_o = [context.defer_gradient(layer, at.tokens) for layer in layers]
        x = entering.wait()

        k, v = self._heads(x, self.k_proj, late_k), self._heads(x, self.v_proj, late_v)
        if self.kv_of_head is not None:
            k, v = (torch.stack([t[:, head] for head in self.kv_of_head], dim=1) for t in (k, v))
        k = kernels.rotate(self.k_norm(k), at.cos, at.sin)
        gathering = None if at.keys is None else start_gather(torch.stack([k, v], 1), context.mesh.cp)
        q = kernels.rotate(self.q_norm(self._heads(x, self.q_proj, late_q)), at.cos, at.sin)
        if gathering is not None and at.keys is not None:
            k, v = gathering.wait().index_select(0, at.keys).unbind(1)
        if cache is not None:
            k, v = cache.extend(k, v)
        out = kernels.attention(q, k, v, at.spans, self.window)
        return context.product(out.flatten(1), self.o_proj, late_o)

    def _heads(self, x: Tensor, layer: nn.Linear, late: LateGradient | None) -> Tensor:
        """The layer's output as [tokens, heads, dim]."""
        return add_bias(self.context.product(x, layer, late), layer).unflatten(1, (-1, self.head_dim))


class FeedForward(nn.Module):
    def __init__(self, arch: Architecture, context: LayerContext) -> None:
        super().__init__()
        self.context = context
        self.gate_proj = nn.Linear(arch.hidden_size, arch.intermediate_size, arch.mlp_bias)
        self.up_proj = nn.Linear(arch.hidden_size, arch.intermediate_size, arch.mlp_bias)
        self.down_proj = nn.Linear(arch.intermediate_size, arch.hidden_size, arch.mlp_bias)

    def split(self) -> None:
        split_columns(self.gate_proj, self.context.tp.axis)
        split_columns(self.up_proj, self.context.tp.axis)
        split_row_weights(self.down_proj, self.context.tp.axis)

    def forward(self, x: Tensor, at: Positions, late_down: LateGradient | None) -> Tensor:
        """`late_down` defers the gradient of `down_proj` to a collective that came before this call."""
        context = self.context
        entering = context.tp.enter(x)
        late_gate, late_up = [
            context.defer_gradient(layer, at.tokens) for layer in (self.gate_proj, self.up_proj)
        ]
        x = entering.wait()
        gate = add_bias(context.product(x, self.gate_proj, late_gate), self.gate_proj)
        up = add_bias(context.product(x, self.up_proj, late_up), self.up_proj)
        partial = context.product(context.kernels.swiglu(gate, up), self.down_proj, late_down)
        return add_bias(context.tp.leave(partial).wait(), self.down_proj)
