"""Attention and the feed-forward layer, on `[tokens, hidden]`.

Each works on whatever share of its weights it holds, so one process and tensor parallel run the same code.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from meshwright.config.architecture import Architecture
from meshwright.kernels.choose import Kernels
from meshwright.kernels.elementwise import RMSNorm, rotate, swiglu
from meshwright.models.decoder.stream import Positions
from meshwright.parallel.collectives import gather_over
from meshwright.parallel.tensor import TensorParallel, split_columns, split_row_weights
from meshwright.runtime.mesh import Mesh


@dataclass(frozen=True)
class Setting:
    """Where a layer runs."""

    kernels: Kernels
    mesh: Mesh
    tp: TensorParallel
    linear: Callable[[Tensor, Tensor], Tensor]
    """The product in the blocks' projections."""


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


def project(x: Tensor, layers: list[nn.Linear], setting: Setting) -> list[Tensor]:
    """Column-split layers on the residual stream.

    One fused product is no faster, and backward would keep a joined copy of weights that FSDP has freed.
    """
    x = setting.tp.enter(x)
    return [_add_bias(_product(x, layer, setting), layer) for layer in layers]


def project_back(x: Tensor, layer: nn.Linear, setting: Setting) -> Tensor:
    """A row-split layer, whose sum returns to the residual stream."""
    return _add_bias(setting.tp.leave(_product(x, layer, setting)), layer)


def _product(x: Tensor, layer: nn.Linear, setting: Setting) -> Tensor:
    out, delta = setting.linear(x, layer.weight), getattr(layer, "delta", None)
    return out if delta is None else out + delta(x)


def _add_bias(out: Tensor, layer: nn.Linear) -> Tensor:
    return out if layer.bias is None else out + layer.bias


class Attention(nn.Module):
    def __init__(self, arch: Architecture, layer: int, setting: Setting) -> None:
        super().__init__()
        self.setting, self.head_dim, self.window = setting, arch.head_dim, arch.windows[layer]
        self.q_proj = nn.Linear(arch.hidden_size, arch.heads * arch.head_dim, arch.qkv_bias)
        self.k_proj = nn.Linear(arch.hidden_size, arch.kv_heads * arch.head_dim, arch.qkv_bias)
        self.v_proj = nn.Linear(arch.hidden_size, arch.kv_heads * arch.head_dim, arch.qkv_bias)
        self.o_proj = nn.Linear(arch.heads * arch.head_dim, arch.hidden_size, arch.output_bias)
        self.q_norm = RMSNorm(arch.head_dim, arch.norm_eps) if arch.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(arch.head_dim, arch.norm_eps) if arch.qk_norm else nn.Identity()
        self.kv_of_head: list[int] | None = None

    def split(self) -> None:
        tp = self.setting.tp.axis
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
        outputs = project(x, [self.q_proj, self.k_proj, self.v_proj], self.setting)
        q, k, v = (out.unflatten(1, (-1, self.head_dim)) for out in outputs)  # [tokens, heads, dim]
        if self.kv_of_head is not None:
            k, v = (torch.stack([t[:, head] for head in self.kv_of_head], dim=1) for t in (k, v))
        q, k = rotate(self.q_norm(q), at.cos, at.sin), rotate(self.k_norm(k), at.cos, at.sin)
        if at.keys is not None:
            k, v = (
                gather_over(torch.stack([k, v], 1), self.setting.mesh.cp).index_select(0, at.keys).unbind(1)
            )
        if cache is not None:
            k, v = cache.extend(k, v)
        out = self.setting.kernels.attention(q, k, v, at.spans, self.window)
        return project_back(out.flatten(1), self.o_proj, self.setting)


class FeedForward(nn.Module):
    def __init__(self, arch: Architecture, setting: Setting) -> None:
        super().__init__()
        self.setting = setting
        self.gate_proj = nn.Linear(arch.hidden_size, arch.intermediate_size, arch.mlp_bias)
        self.up_proj = nn.Linear(arch.hidden_size, arch.intermediate_size, arch.mlp_bias)
        self.down_proj = nn.Linear(arch.intermediate_size, arch.hidden_size, arch.mlp_bias)

    def split(self) -> None:
        split_columns(self.gate_proj, self.setting.tp.axis)
        split_columns(self.up_proj, self.setting.tp.axis)
        split_row_weights(self.down_proj, self.setting.tp.axis)

    def forward(self, x: Tensor, at: Positions) -> tuple[Tensor, None]:
        gate, up = project(x, [self.gate_proj, self.up_proj], self.setting)
        return project_back(swiglu(gate, up), self.down_proj, self.setting), None
