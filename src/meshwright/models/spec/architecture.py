"""The built-in decoder's architecture, read from the keys of a `config.json`."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from meshwright.config.section import Count, NonNegative, Number, Positive, Section
from meshwright.errors import InputError, nearest

MAX_LAYERS = 4096
AboveZero = Annotated[Number, Field(gt=0)]


class Unsupported(InputError):
    """A valid model that the built-in decoder does not implement."""


class Rope(Section):
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    rope_theta: AboveZero
    factor: AboveZero = 1.0
    original_max_position_embeddings: Positive
    low_freq_factor: AboveZero = 1.0
    high_freq_factor: AboveZero = 4.0
    attention_factor: NonNegative | None = None
    beta_fast: AboveZero = 32.0
    beta_slow: AboveZero = 1.0
    mscale: NonNegative | None = None
    mscale_all_dim: NonNegative | None = None
    truncate: bool = True


class _Keys(Section):
    """The keys that shape the arithmetic, with Llama's defaults."""

    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Positive
    num_attention_heads: Positive
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Positive = 2048
    initializer_range: NonNegative = 0.02
    rms_norm_eps: NonNegative = 1e-6
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    rope_theta: AboveZero = 10000.0
    original_max_position_embeddings: Positive | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: NonNegative = 1.0
    attention_dropout: NonNegative = 0.0
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: Positive | None = None
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    num_experts: Count = 0
    num_experts_per_tok: Positive = 2
    moe_intermediate_size: Positive | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: Positive = 1
    mlp_only_layers: list[int] | None = None
    router_aux_loss_coef: NonNegative = 0.001
    router_jitter_noise: NonNegative = 0.0


_COMMON = {
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "hidden_act", "max_position_embeddings", "initializer_range"),
    *("rms_norm_eps", "tie_word_embeddings", "pad_token_id", "attention_dropout"),
    *("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"),
    "original_max_position_embeddings",
}
_QWEN = {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
_LAYERED = {"num_key_value_heads": 32, "max_window_layers": 28, "layer_types": None}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_ROUTER = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.001}
# Each family's own keys, and its defaults in Transformers where they are not Llama's.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"attention_bias": False, "mlp_bias": False},
    "mistral": {**_MISTRAL, "sliding_window": 4096},
    "qwen2": {**_QWEN, **_LAYERED},
    "qwen3": {**_QWEN, **_LAYERED, "attention_bias": False, "head_dim": 128},
    "qwen3_moe": {
        **_QWEN,
        **_ROUTER,
        **{"num_key_value_heads": 4, "attention_bias": False, "num_experts": 128, "num_experts_per_tok": 8},
        **{"moe_intermediate_size": 768, "norm_topk_prob": False, "decoder_sparse_step": 1},
        "mlp_only_layers": None,
    },
    "mixtral": {
        **_MISTRAL,
        **_ROUTER,
        **{"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
        **{"num_experts": 8, "router_jitter_noise": 0.0},
    },
}
# Keys that say nothing about the function that the model computes.
_DESCRIPTIVE = {
    *("model_type", "architectures", "transformers_version", "_name_or_path", "dtype", "torch_dtype"),
    *("bos_token_id", "eos_token_id", "use_cache", "pretraining_tp", "output_router_logits"),
    *("return_dict", "output_hidden_states", "output_attentions", "id2label", "label2id", "problem_type"),
    *("chunk_size_feed_forward", "is_encoder_decoder"),
}


@dataclass(frozen=True)
class Sizes:
    """What decides a decoder's memory and time."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    tied: bool
    windows: tuple[int | None, ...]
    """For each layer, how many tokens a query sees; None for all."""
    qk_norm: bool
    sparse_layers: tuple[int, ...]
    experts: int
    top_k: int
    expert_size: int


@dataclass(frozen=True)
class Architecture(Sizes):
    model_type: str
    norm_eps: float
    init_std: float
    pad_id: int | None
    rope: Rope
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    norm_top_k: bool
    aux_loss_coef: float


def known_keys(model_type: str) -> set[str]:
    aliases = {"num_local_experts"} if "num_experts" in FAMILIES[model_type] else set()
    return _COMMON | _DESCRIPTIVE | set(FAMILIES[model_type]) | aliases


def check_keys(given: dict[str, Any], known: set[str], model_type: str) -> None:
    """Refuse a key of `[model.config]` that the model would ignore."""
    for key in sorted(given.keys() - known):
        hint = f"; did you mean {close}?" if (close := nearest(key, known)) else "."
        raise InputError(f"model.config.{key} is not a key of {model_type} models{hint}")


def refuse_quantized(config: dict[str, Any]) -> None:
    """`merge_config` has removed the schemes that are dequantised as they load."""
    if settings := config.get("quantization_config"):
        scheme = settings.get("quant_method", "bitsandbytes") if isinstance(settings, dict) else settings
        raise InputError(
            f"The model is quantized with {scheme}, which meshwright cannot read; use the original. It reads "
            'fp8 and mxfp4, and model.quantize = "nf4" keeps any model\'s frozen weights in four bits.'
        )


def read_architecture(config: dict[str, Any]) -> Architecture:
    """Read the keys. Raises `Unsupported` if the built-in decoder would not compute as Transformers does."""
    family = config.get("model_type", "llama")
    if not isinstance(family, str) or family not in FAMILIES:
        raise Unsupported(f"model_type={family!r} is not one of {', '.join(FAMILIES)}")
    refuse_quantized(config)
    values = {key: value for key, value in config.items() if key in _COMMON or key in FAMILIES[family]}
    if "num_local_experts" in config and "num_experts" in FAMILIES[family]:
        values["num_experts"] = config["num_local_experts"]
    try:
        keys = _Keys.model_validate(FAMILIES[family] | values)
    except ValidationError as error:
        raise InputError("\n".join(map(_explain, error.errors()))) from None
    for key in ("hidden_act", "attention_dropout", "router_jitter_noise", "partial_rotary_factor"):
        if getattr(keys, key) != _Keys.model_fields[key].default:
            raise Unsupported(f"{key}={getattr(keys, key)!r} is not implemented")
    if config.get("is_causal") is False:
        raise Unsupported("is_causal=false is not implemented")
    if config.get("per_layer_config"):
        raise Unsupported("per_layer_config is not implemented")
    if family == "mistral" and "layer_types" in config:  # Transformers reads this as another family.
        raise Unsupported("layer_types is not implemented for mistral")
    return _checked(_build(family, keys))


def _explain(problem: Any) -> str:
    if problem["type"] == "missing":
        return f"model.config.{problem['loc'][0]} is required without model.source."
    return f"model.config.{problem['loc'][0]}={problem['input']!r}: {problem['msg']}."


def _build(family: str, keys: _Keys) -> Architecture:
    if keys.num_hidden_layers > MAX_LAYERS:
        raise InputError(f"model.config.num_hidden_layers={keys.num_hidden_layers} is above {MAX_LAYERS}.")
    if keys.head_dim is None and keys.hidden_size % keys.num_attention_heads:
        raise InputError(
            f"model.config.num_attention_heads={keys.num_attention_heads} does not divide "
            f"hidden_size={keys.hidden_size}; change one of them, or give head_dim."
        )
    if not -keys.vocab_size <= (keys.pad_token_id or 0) < keys.vocab_size:
        raise InputError(
            f"model.config.pad_token_id={keys.pad_token_id} is outside the vocabulary of {keys.vocab_size}."
        )
    sparse = [
        layer
        for layer in range(keys.num_hidden_layers if keys.num_experts > 0 else 0)
        if layer not in (keys.mlp_only_layers or ()) and (layer + 1) % keys.decoder_sparse_step == 0
    ]
    return Architecture(
        model_type=family,
        vocab_size=keys.vocab_size,
        hidden_size=keys.hidden_size,
        intermediate_size=keys.intermediate_size,
        layers=keys.num_hidden_layers,
        heads=keys.num_attention_heads,
        kv_heads=keys.num_key_value_heads or keys.num_attention_heads,
        head_dim=keys.head_dim or keys.hidden_size // keys.num_attention_heads,
        norm_eps=keys.rms_norm_eps,
        init_std=keys.initializer_range,
        tied=keys.tie_word_embeddings,
        pad_id=None if keys.pad_token_id is None else keys.pad_token_id % keys.vocab_size,
        rope=_rope(keys),
        windows=_windows(family, keys),
        qkv_bias=keys.attention_bias or family == "qwen2",
        output_bias=keys.attention_bias,
        mlp_bias=keys.mlp_bias,
        qk_norm=family in ("qwen3", "qwen3_moe"),
        sparse_layers=tuple(sparse),
        experts=keys.num_experts if sparse else 0,
        top_k=keys.num_experts_per_tok,
        expert_size=keys.moe_intermediate_size or keys.intermediate_size,
        norm_top_k=keys.norm_topk_prob or family == "mixtral",
        aux_loss_coef=keys.router_aux_loss_coef,
    )


def _rope(keys: _Keys) -> Rope:
    given = {k: v for k, v in (keys.rope_scaling or keys.rope_parameters or {}).items() if v is not None}
    if "type" in given:  # The oldest spelling.
        given.setdefault("rope_type", given.pop("type"))
    if given.get("partial_rotary_factor") == 1:
        del given["partial_rotary_factor"]
    values = {"rope_theta": keys.rope_theta, "original_max_position_embeddings": keys.max_position_embeddings}
    values |= given
    if keys.original_max_position_embeddings:  # Transformers prefers it to the one inside.
        values["original_max_position_embeddings"] = keys.original_max_position_embeddings
    try:
        rope = Rope.model_validate(values)
    except ValidationError:
        raise Unsupported(f"the RoPE setting {json.dumps(given, default=str)} is not implemented") from None
    needs = {"linear": {"factor"}, "llama3": {"factor", "low_freq_factor", "high_freq_factor"}}
    if missing := needs.get(rope.rope_type, set()) - given.keys():
        raise InputError(f"model.config: {rope.rope_type} RoPE scaling needs {', '.join(sorted(missing))}.")
    if rope.rope_type == "default" and rope.factor != 1:
        raise InputError("model.config: a RoPE factor needs a rope_type: linear, llama3 or yarn.")
    if rope.rope_type == "yarn" and "factor" not in given:
        factor = keys.max_position_embeddings / rope.original_max_position_embeddings
        return rope.model_copy(update={"factor": factor})
    return rope


def _windows(family: str, keys: _Keys) -> tuple[int | None, ...]:
    window = keys.sliding_window if keys.use_sliding_window or not family.startswith("qwen") else None
    layers = range(keys.num_hidden_layers)
    if "layer_types" not in FAMILIES[family]:
        return tuple(window for _ in layers)
    if keys.layer_types is None:
        return tuple(window if layer >= keys.max_window_layers else None for layer in layers)
    if len(keys.layer_types) != len(layers):
        raise InputError(
            f"model.config.layer_types has {len(keys.layer_types)} entries for {len(layers)} layers; "
            'give one for each, or "null".'
        )
    if window is None and "sliding_attention" in keys.layer_types:
        raise InputError("model.config.layer_types has sliding layers; they need use_sliding_window=true.")
    return tuple(window if kind == "sliding_attention" else None for kind in keys.layer_types)


def _checked(arch: Architecture) -> Architecture:
    if arch.heads % arch.kv_heads:
        raise InputError(
            f"model.config.num_key_value_heads={arch.kv_heads} does not divide the {arch.heads} heads."
        )
    if arch.head_dim % 2:
        raise InputError(f"model.config gives heads of size {arch.head_dim}; RoPE needs an even size.")
    if arch.sparse_layers and arch.top_k > arch.experts:
        raise InputError(
            f"model.config.num_experts_per_tok={arch.top_k} is more than the {arch.experts} experts."
        )
    return arch
