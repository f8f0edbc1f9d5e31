"""The built-in decoder's parameters, worked out from its architecture: names, shapes, cuts and FLOPs."""

import math
from typing import Literal, NamedTuple

from meshwright.config.lora import LoraConfig
from meshwright.models.spec.architecture import Architecture, Sizes

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
Cut = Literal["rows", "columns", "kv", "gathered", "ep"] | None
"""How a layout splits a parameter. tp cuts `rows` or `columns`, and the rows of `kv` if it divides the key
heads. The rows of `gathered` are cut too, but its output is joined again.
`ep` marks a stack of experts, which only ep cuts."""


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    cut: Cut = None


def decoder_parameters(arch: Architecture, lora: LoraConfig | None = None) -> list[Parameter]:
    layers = [found for layer in range(arch.layers) for found in layer_parameters(arch, layer, lora)]
    return [*table_parameters(arch), *layers, Parameter("model.norm.weight", (arch.hidden_size,))]


def table_parameters(arch: Architecture) -> list[Parameter]:
    """The two tables over the vocabulary: the embedding and, unless it is tied, the output layer."""
    names = [EMBEDDING] if arch.tied else [EMBEDDING, HEAD]
    return [Parameter(name, (arch.vocab_size, arch.hidden_size), "rows") for name in names]


def layer_parameters(arch: Architecture, layer: int, lora: LoraConfig | None = None) -> list[Parameter]:
    prefix, hidden = f"model.layers.{layer}.", arch.hidden_size
    queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    found = [Parameter(f"{name}_layernorm.weight", (hidden,)) for name in ("input", "post_attention")]
    if arch.qk_norm:
        found += [Parameter(f"self_attn.{name}_norm.weight", (arch.head_dim,)) for name in ("q", "k")]

    def linear(name: str, rows: int, columns: int, cut: Cut, bias: bool) -> None:
        row_cut, column_cut = (None, cut) if cut == "columns" else (cut, None)
        found.append(Parameter(f"{name}.weight", (rows, columns), cut))
        if bias:
            found.append(Parameter(f"{name}.bias", (rows,), row_cut))
        if lora and lora.adapts_layer(prefix + name):
            found.append(Parameter(f"{name}.lora_A.weight", (lora.rank, columns), column_cut))
            found.append(Parameter(f"{name}.lora_B.weight", (rows, lora.rank), row_cut))

    linear("self_attn.q_proj", queries, hidden, "rows", arch.qkv_bias)
    linear("self_attn.k_proj", keys, hidden, "kv", arch.qkv_bias)
    linear("self_attn.v_proj", keys, hidden, "kv", arch.qkv_bias)
    linear("self_attn.o_proj", hidden, queries, "columns", arch.output_bias)
    if layer in arch.sparse_layers:
        found.append(Parameter("mlp.gate.weight", (arch.experts, hidden)))
        found.append(Parameter("mlp.experts.gate_proj", (arch.experts, arch.expert_size, hidden), "ep"))
        found.append(Parameter("mlp.experts.up_proj", (arch.experts, arch.expert_size, hidden), "ep"))
        found.append(Parameter("mlp.experts.down_proj", (arch.experts, hidden, arch.expert_size), "ep"))
        stacks = {"gate_up_proj": (2 * arch.expert_size, hidden), "down_proj": (hidden, arch.expert_size)}
        for stack, (rows, columns) in stacks.items():
            if lora and lora.adapts_stack(f"{prefix}mlp.experts.{stack}"):
                path = f"mlp.experts.adapters.{stack}"
                found.append(Parameter(f"{path}.lora_A.weight", (arch.experts, lora.rank, columns), "ep"))
                found.append(Parameter(f"{path}.lora_B.weight", (arch.experts, rows, lora.rank), "ep"))
    else:
        linear("mlp.gate_proj", arch.intermediate_size, hidden, "rows", arch.mlp_bias)
        linear("mlp.up_proj", arch.intermediate_size, hidden, "rows", arch.mlp_bias)
        linear("mlp.down_proj", hidden, arch.intermediate_size, "columns", arch.mlp_bias)
    return [parameter._replace(name=prefix + parameter.name) for parameter in found]


def local_shape(arch: Sizes, shape: tuple[int, ...], cut: Cut, tp: int, ep: int) -> tuple[int, ...]:
    """The largest part of a parameter that a rank holds, before FSDP shards it."""
    if cut is None or (cut == "kv" and arch.kv_heads % tp):
        return shape
    dim, ranks = 1 if cut == "columns" else 0, ep if cut == "ep" else tp
    return (*shape[:dim], math.ceil(shape[dim] / ranks), *shape[dim + 1 :])


def layer_flops(arch: Architecture, seq_len: int) -> list[float]:
    """Each layer's forward and backward for one token, counting the causal half of attention."""
    flops = []
    for layer, window in enumerate(arch.windows):
        used = sum(
            arch.top_k * math.prod(shape[1:]) if cut == "ep" else math.prod(shape)
            for _, shape, cut in layer_parameters(arch, layer)
            if len(shape) > 1
        )
        flops.append(6 * used + 12 * arch.heads * arch.head_dim * mean_keys(window, seq_len))
    return flops


def head_flops(arch: Architecture) -> float:
    return 6 * arch.vocab_size * arch.hidden_size


def flops_per_token(arch: Architecture, seq_len: int) -> float:
    return sum(layer_flops(arch, seq_len)) + head_flops(arch)


def mean_keys(window: int | None, seq_len: int) -> float:
    """How many keys a query attends to, on average over a sequence."""
    reach = min(window or seq_len, seq_len)
    return reach - reach**2 / (2 * seq_len)
