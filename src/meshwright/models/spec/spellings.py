"""Settings that a `config.json` can spell in more than one way, where one spelling hides another."""

from typing import Any

from meshwright.errors import InputError
from meshwright.weights.index import dequantized_scheme

_ROPE = ("rope_scaling", "rope_parameters")  # The old spelling, which wins, and the new.
_LENGTH, _ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"
_NEED_ORIGINAL = ("yarn", "llama3", "longrope")
_EXPERTS = ("num_experts", "num_local_experts")


def merge_config(source: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A source's config with `[model.config]` applied, so that no key of the source hides a change."""
    merged = dict(source)
    if dequantized_scheme(source):
        del merged["quantization_config"]
    if changes.keys() & {"rope_theta", *_ROPE}:
        old, new = _rope(source), _rope(changes)
        merged = {key: value for key, value in merged.items() if key not in _ROPE}
        if "rope_theta" in old:
            merged["rope_theta"] = old.pop("rope_theta")
        # A table that names no type adjusts the source's scaling; an empty one or "null" removes it.
        removed = bool(changes.keys() & _ROPE) and not new
        rope = new if removed or new.keys() & {"rope_type", "type"} else old | new
        changes = {key: value for key, value in changes.items() if key not in _ROPE}
        merged |= {"rope_parameters": rope} if rope else {}
    if changes.keys() & _EXPERTS:
        merged = {key: value for key, value in merged.items() if key not in _EXPERTS}
    if changes.keys() & {"use_sliding_window", "max_window_layers"}:
        merged.pop("layer_types", None)  # Derived from those two.
    merged |= changes
    off = merged.get("model_type") in ("qwen2", "qwen3", "qwen3_moe") and not merged.get("use_sliding_window")
    if off and changes.get("sliding_window") and "use_sliding_window" not in changes:
        raise InputError("model.config.sliding_window has no effect without use_sliding_window=true.")
    return merged


def with_original_context(source: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """The `changes`, saying which context their RoPE scaling extends.

    Transformers assumes `max_position_embeddings`, which is wrong once the job has raised that too.
    """
    merged, before = merge_config(source, changes), source.get(_LENGTH)
    is_extended = before and merged.get(_LENGTH) != before and _scaling(merged) in _NEED_ORIGINAL
    if not is_extended or _ORIGINAL in merged or _ORIGINAL in _rope(merged):
        return changes
    key = next((key for key in _ROPE if changes.get(key)), "rope_parameters")
    return changes | {key: _rope(changes) | {_ORIGINAL: before}}


def covering(config: dict[str, Any], length: int) -> dict[str, Any]:
    """The same model, with a `max_position_embeddings` of at least the `length` that it was trained on."""
    most, rope = config.get(_LENGTH), _rope(config)
    if not most or most >= length:
        return config
    if _scaling(config) in _NEED_ORIGINAL:  # These two default to what the old length gives.
        rope.setdefault(_ORIGINAL, most)
        rope["factor"] = rope.get("factor") or most / rope[_ORIGINAL]
    return config | {_LENGTH: length, "rope_parameters": rope}


def in_both_spellings(config: dict[str, Any]) -> dict[str, Any]:
    """Repeat `rope_parameters` in the old spelling, or readers that predate it use their own defaults."""
    rope = dict(config.get("rope_parameters") or {})
    if not rope or any(isinstance(value, dict) for value in rope.values()):  # Set by kind of layer.
        return config
    outside = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    return config | outside | {"rope_scaling": None if rope.get("rope_type") == "default" else rope}


def _scaling(config: dict[str, Any]) -> str | None:
    return _rope(config).get("rope_type") or _rope(config).get("type")


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise InputError(f"model.config: the RoPE setting {rope!r} must be a table.")
    return dict(rope)
