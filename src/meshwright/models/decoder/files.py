"""The files of the families that the built-in decoder loads. They differ from it only in their experts."""

from collections.abc import Sequence

from meshwright.models.spec.architecture import Architecture
from meshwright.runtime.shards import Shard
from meshwright.weights.lazy import LazyTensor
from meshwright.weights.load import check_fit, fill, tie
from meshwright.weights.mappers import Chain, Mapper, Rename, SideBySide, Split, Stack
from meshwright.weights.source import Source

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Transformers fuses these in memory, and in files that it saves with `save_original_format=False`.
_UNFUSE = Split("*.experts.gate_up_proj", ["*.experts.gate_proj", "*.experts.up_proj"], dim=1)


def family_mapper(arch: Architecture) -> Mapper:
    """From the names in the family's published files to the decoder's."""
    if not arch.sparse_layers:
        return Chain()
    ours = ("gate_proj", "up_proj", "down_proj")
    mixtral = arch.model_type == "mixtral"
    stacks = [
        Stack(f"*.mlp.experts.#.{theirs}.weight", f"*.mlp.experts.{name}")
        for theirs, name in zip(("w1", "w3", "w2") if mixtral else ours, ours, strict=True)
    ]
    return Chain(Rename("*.block_sparse_moe.*", "*.mlp.*") if mixtral else Chain(), SideBySide(*stacks))


def pretrained_tensors(source: Source, arch: Architecture) -> dict[str, LazyTensor]:
    """The source's tensors under the decoder's names, checked against the architecture."""
    tensors = Chain(family_mapper(arch), _UNFUSE)(source.tensors())
    if source.config.get("tie_word_embeddings") and (shared := tensors.get(EMBEDDING) or tensors.get(HEAD)):
        tensors = {EMBEDDING: shared, HEAD: shared} | tensors  # So that a job can untie them.
    if arch.tied:
        tensors = tie(source.name, tensors, {HEAD: EMBEDDING})
    return check_fit(source.name, tensors, decoder_shapes(arch), unused=["*.rotary_emb.inv_freq"])


def load_pretrained(source: Source, arch: Architecture, shards: Sequence[Shard]) -> set[str]:
    """Fill the shards and return their names. Adapters and balancing biases are left as they are."""
    return fill(shards, pretrained_tensors(source, arch))


def decoder_shapes(arch: Architecture) -> dict[str, tuple[int, ...]]:
    hidden = arch.hidden_size
    shapes: dict[str, tuple[int, ...]] = {
        EMBEDDING: (arch.vocab_size, hidden),
        "model.norm.weight": (hidden,),
    }
    if not arch.tied:
        shapes[HEAD] = shapes[EMBEDDING]
    for layer in range(arch.layers):
        block = _block_shapes(arch, layer in arch.sparse_layers)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    return shapes


def _block_shapes(arch: Architecture, sparse: bool) -> dict[str, tuple[int, ...]]:
    hidden, queries, keys = arch.hidden_size, arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    shapes: dict[str, tuple[int, ...]] = {}

    def linear(name: str, outputs: int, inputs: int, bias: bool) -> None:
        shapes[f"{name}.weight"] = (outputs, inputs)
        if bias:
            shapes[f"{name}.bias"] = (outputs,)

    shapes["input_layernorm.weight"] = shapes["post_attention_layernorm.weight"] = (hidden,)
    for name, outputs in (("q", queries), ("k", keys), ("v", keys)):
        linear(f"self_attn.{name}_proj", outputs, hidden, arch.qkv_bias)
    linear("self_attn.o_proj", hidden, queries, arch.output_bias)
    if arch.qk_norm:
        shapes["self_attn.q_norm.weight"] = shapes["self_attn.k_norm.weight"] = (arch.head_dim,)
    inner = arch.expert_size if sparse else arch.intermediate_size
    for name, shape in (("gate", (inner, hidden)), ("up", (inner, hidden)), ("down", (hidden, inner))):
        if sparse:
            shapes[f"mlp.experts.{name}_proj"] = (arch.experts, *shape)
        else:
            linear(f"mlp.{name}_proj", *shape, arch.mlp_bias)
    if sparse:
        linear("mlp.gate", arch.experts, hidden, bias=False)
    return shapes
