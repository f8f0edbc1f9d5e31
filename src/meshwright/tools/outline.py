"""A job's model as far as its config tells: the architecture, and the decoder's parameters. No torch."""

from typing import Any, Literal, NamedTuple

from meshwright.config import Config
from meshwright.config.paths import expanded
from meshwright.config.patterns import matches
from meshwright.errors import InputError
from meshwright.models.spec.architecture import (
    FAMILIES,
    Architecture,
    Unsupported,
    check_keys,
    known_keys,
    read_architecture,
)
from meshwright.models.spec.spellings import merge_config

Cut = Literal["rows", "columns", "kv", "ep"] | None
"""What tp cuts: `kv` is the rows, if tp divides the key heads. Only ep cuts experts."""
# A job that gives all of these is taken to give the whole architecture, and the Hub is not asked.
_SHAPE = {
    *("model_type", "vocab_size", "hidden_size", "intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
}


class Parameter(NamedTuple):
    """A vector has one column."""

    name: str
    rows: int
    columns: int = 1
    cut: Cut = None
    matrices: int = 1


def model_keys(config: Config) -> dict[str, Any]:
    """The keys of the job's `config.json`. Of a source, only that file is read, and only if need be."""
    given, source = config.model.config, config.model.source
    if source is not None and (expanded(source).is_dir() or not _SHAPE.issubset(given)):
        from meshwright.weights.source import open_source

        return merge_config(open_source(source, config.model.revision).config, given)
    if not given:
        raise InputError("The job has no model: give model.source, or an architecture in [model.config].")
    keys = merge_config({"model_type": "llama"}, given)
    if "vocab_size" not in keys:
        from meshwright.data.tokenizers.load import load_tokenizer

        keys["vocab_size"] = load_tokenizer(config.data.tokenizer or "bytes").vocab_size
    return keys


def without_source(config: Config) -> Config:
    """The same architecture from scratch. A family that only Transformers knows keeps its source."""
    keys = model_keys(config)
    if (family := str(keys.get("model_type"))) in FAMILIES:  # A config.json may hold keys that a job may not.
        wanted = known_keys(family) | config.model.config.keys()
        keys = {key: value for key, value in keys.items() if key in wanted}
    elif config.model.source is not None:
        return config
    return config.replace(model={"source": None, "revision": None, "config": keys})


def builtin_architecture(config: Config) -> Architecture:
    """Raises `Unsupported` if the job does not run in the built-in decoder."""
    if config.code.model is not None or config.model.implementation == "transformers":
        raise Unsupported("the job names " + ("code.model" if config.code.model else "Transformers' code"))
    arch = read_architecture(model_keys(config))
    check_keys(config.model.config, known_keys(arch.model_type), arch.model_type)
    return arch


def table_parameters(arch: Architecture) -> list[Parameter]:
    """The embedding, and unless it is tied, the output layer."""
    names = ["model.embed_tokens.weight"] + ([] if arch.tied else ["lm_head.weight"])
    return [Parameter(name, arch.vocab_size, arch.hidden_size, "rows") for name in names]


def layer_parameters(config: Config, arch: Architecture, layer: int) -> list[Parameter]:
    hidden, inner, prefix, lora = (
        arch.hidden_size,
        arch.intermediate_size,
        f"model.layers.{layer}.",
        config.lora,
    )
    q, kv = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    found = [Parameter(f"{name}_layernorm.weight", hidden) for name in ("input", "post_attention")]
    found += [Parameter(f"self_attn.{name}_norm.weight", arch.head_dim) for name in "qk" if arch.qk_norm]

    def linear(name: str, rows: int, columns: int, cut: Cut, bias: bool) -> None:
        of_rows = None if cut == "columns" else cut
        found.append(Parameter(f"{name}.weight", rows, columns, cut))
        if bias:
            found.append(Parameter(f"{name}.bias", rows, 1, of_rows))
        if lora and (lora.targets == "all-linear" or any(matches(prefix + name, p) for p in lora.targets)):
            found.append(Parameter(f"{name}.lora_A.weight", lora.rank, columns, None if of_rows else cut))
            found.append(Parameter(f"{name}.lora_B.weight", rows, lora.rank, of_rows))

    linear("self_attn.q_proj", q, hidden, "rows", arch.qkv_bias)
    linear("self_attn.k_proj", kv, hidden, "kv", arch.qkv_bias)
    linear("self_attn.v_proj", kv, hidden, "kv", arch.qkv_bias)
    linear("self_attn.o_proj", hidden, q, "columns", arch.output_bias)
    if layer in arch.sparse_layers:
        found.append(Parameter("mlp.gate.weight", arch.experts, hidden))
        for name in ("gate", "up", "down"):
            found.append(Parameter(f"mlp.experts.{name}_proj", arch.expert_size, hidden, "ep", arch.experts))
    else:
        linear("mlp.gate_proj", inner, hidden, "rows", arch.mlp_bias)
        linear("mlp.up_proj", inner, hidden, "rows", arch.mlp_bias)
        linear("mlp.down_proj", hidden, inner, "columns", arch.mlp_bias)
    return [parameter._replace(name=prefix + parameter.name) for parameter in found]


def parameter_names(config: Config, arch: Architecture) -> list[str]:
    layers = [found for layer in range(arch.layers) for found in layer_parameters(config, arch, layer)]
    return ["model.norm.weight", *(found.name for found in table_parameters(arch) + layers)]
