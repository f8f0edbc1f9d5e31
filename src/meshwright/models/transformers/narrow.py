"""A config of the same model that is narrow enough to run in a moment. Sizes are recognised by their keys.

It keeps the depth, the lists by layer, and whether `tp` and `ep` divide the heads and the experts. A length
at which the model changes its behaviour, such as a window, moves inside the short rows if the job's rows
reach it, and otherwise just past them, where a stream of several rows still meets it.
"""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from meshwright.config.batches import share
from meshwright.config.distributed import divisors

Keys = dict[str, Any]

ROW_LENGTH, VOCABULARY = 24, 211
_POSITIONS, _REACHED, _UNREACHED = 32, 6, ROW_LENGTH + 2
_HEAD_SIZE, _NARROW_ENOUGH = 16, 128
_NEARLY_ZERO = 1e-12  # Such a dropout takes the code's path for dropout, and drops nothing.

HIDDEN = re.compile(r"hidden_size|d_model|n_embd|emb_dim")
_LIKE_HIDDEN = re.compile(
    r"(input_|output_)?embedding_(size|dim)|.*_embed_(proj_)?dim|lru_width|input_size|dim_model_base"
    r"|(attention|backbone)_hidden_size|hidden_size_global|adapter_in_dim|adapter_input_size"
)
_TOWER_OUTPUTS = re.compile(r"adapter_out_dim|out_hidden_size")
_QUERY_HEADS = re.compile(r"(n|num)_heads?|(\w+_)?attention_heads(_per_layer)?")
KEY_HEADS = re.compile(r"\w*num_\w*(key_value|kv)_heads|kv_n_heads|num_query_groups")
_LINEAR_HEADS = re.compile(r"linear_num_\w*heads")
_HEAD_SIZES = re.compile(r"\w*head_(dim|size)|d_head|dim_head|d_kv|kv_channels|rotary_dim")
_STATE_SPACE_HEADS = (
    *(("mamba_n_heads", "mamba_d_head"), ("mamba_num_heads", "mamba_head_dim")),
    *(("n_mamba_heads", "mamba_headdim"), ("num_heads", "head_dim")),
)
_FEED_FORWARD = re.compile(
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|d_?ff|dim_ff|[dn]_inner|feed_forward_size|\w+_mid_dim"
)
_SMALL = re.compile(
    r"\w+(_rank|_lowrank|_multiple_of|_divisible_by|_d_state)|\w*state_size|router_hidden_size"
    r"|hidden_size_per_layer_input|split_ngram_parts|moe_latent_size|(mamba_)?chunk_size"
)
EXPERTS = re.compile(r"num_experts|n_routed_experts|num_local_experts|moe_num_experts")
EXPERTS_PER_TOKEN = re.compile(r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts")
_WITH_FEWER_EXPERTS = {"n_group": 2, "num_expert_group": 2, "topk_group": 1, "zero_expert_num": 4}
_VOCABULARIES = re.compile(r"\w*vocab(_size\w*)?")
_TOKEN_IDS = re.compile(r"\w+_token_(ids?|index)|\w*(pad|bos|eos|unk|mask)_index")
_LIMITS = re.compile(r"max_(position_embeddings|seq_len|target_positions)|n_positions|n_ctx|context_length")
_COMPRESSIONS = re.compile(r"indexer_compress_ratio|index_compression")
_THRESHOLDS = re.compile(
    r"\w*window(_size|_len)?|attention_chunk_size|\w*chunk_length|local_attention|floor_scale|\w+_n_floor|rel_extent"
    r"|index_topk\w*|indexer_budget|index_(block|pool)_size|index_num_local_tokens"
    r"|original_max_position_embeddings"
)


def narrow(keys: Keys, seq_len: int, tp: int = 1, ep: int = 1) -> Keys:
    """`keys` are all those of a config, with the defaults filled in. Towers are narrowed too."""
    parts = {key: narrow(value, seq_len, tp, ep) for key, value in keys.items() if _is_model(value)}
    own = {key: value for key, value in keys.items() if key not in parts and key != "_name_or_path"}
    made = _narrow_layers(_narrow_heads(own, tp), tp, ep)
    made = _shorten(_narrow_vocabulary(made), seq_len)
    made |= {key: _NEARLY_ZERO for key, value in made.items() if is_noise(key, value)}
    if text := parts.get("text_config"):  # The special tokens and the towers' outputs are the text model's.
        made = _move_token_ids(made, text.get("vocab_size", VOCABULARY))
        parts = _change(parts, _TOWER_OUTPUTS, lambda size: next(sizes(text, HIDDEN), size))
    return made | parts


def text_ids(vocab_size: int) -> range:
    """The ids that are not special tokens, which lie at either end of a vocabulary."""
    margin = min(10, vocab_size // 3)
    return range(margin, vocab_size - margin)


def sizes(keys: Keys, pattern: re.Pattern[str]) -> Iterator[int]:
    """The positive sizes under the keys that match, also in lists and in nested tables."""
    for key, value in keys.items():
        if pattern.fullmatch(str(key)):
            yield from filter(_is_size, value if isinstance(value, list | tuple) else [value])
    for value in keys.values():
        if isinstance(value, dict):
            yield from sizes(value, pattern)


def is_noise(key: str, value: Any) -> bool:
    return type(value) is float and value > 0 and re.search("drop|jitter|noise", key) is not None


def _is_size(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_model(value: Any) -> bool:
    return (
        isinstance(value, dict) and "model_type" in value and not value.keys() & {"kv_n_heads", "moe_top_k"}
    )


def _change(keys: Keys, pattern: re.Pattern[str], change: Callable[[int], int]) -> Keys:
    def changed(key: Any, value: Any) -> Any:
        if isinstance(value, dict):
            return _change(value, pattern, change)
        if not pattern.fullmatch(str(key)):
            return value
        if isinstance(value, list | tuple):
            return [changed(key, item) for item in value]
        return change(value) if _is_size(value) else value

    return {key: changed(key, value) for key, value in keys.items()}


def _narrow_heads(keys: Keys, tp: int) -> Keys:
    """Fewer and smaller heads, and the hidden size that they add up to. Ratios between sizes stay."""
    hidden = next(sizes(keys, HIDDEN), 0)
    if hidden <= _NARROW_ENOUGH:
        return keys
    made = _fewer_heads(_fewer_heads(keys, tp, _QUERY_HEADS, KEY_HEADS), tp, _LINEAR_HEADS)
    heads, fewer = (main_heads(table) for table in (keys, made))
    head_size = keys["head_dim"] if _is_size(keys.get("head_dim")) else hidden / heads
    by_head = min(_HEAD_SIZE / head_size, 1)
    narrowed = fewer * (_HEAD_SIZE if "head_dim" in keys or by_head < 1 else hidden // heads)
    made = _change(made, _HEAD_SIZES, lambda size: _scaled(size, by_head, 2))
    made = _change(made, HIDDEN, lambda size: narrowed if size == hidden else size)
    made = _change(made, _LIKE_HIDDEN, lambda size: _scaled(size, narrowed / hidden, 2))
    if "qk_head_dim" in made:
        made["qk_head_dim"] = made["qk_nope_head_dim"] + made["qk_rope_head_dim"]
    for count, size in _STATE_SPACE_HEADS[: None if "state_size" in keys else -1]:
        if _is_size(keys.get(count)) and _is_size(keys.get(size)):
            made[count] = min(keys[count], 4)
            made[size] = _scaled(keys[count] * keys[size] // made[count], narrowed / hidden, 1)
            made = _change(made, re.compile("mamba_d_ssm"), lambda _: made[count] * made[size])  # noqa: B023
            made = _change(made, re.compile(r"(mamba_)?n_?groups"), lambda groups: min(groups, 2))
    return _with_fewer_frequencies(made, by_head)


def main_heads(keys: Keys) -> int:
    named = (keys.get(key) for key in ("num_attention_heads", "decoder_attention_heads"))
    return next(filter(_is_size, named), None) or next(sizes(keys, _QUERY_HEADS), 4)


def _fewer_heads(keys: Keys, tp: int, *patterns: re.Pattern[str]) -> Keys:
    """Divide all counts by one factor that leaves two heads or more, and keeps what `tp` divides."""
    counts = [count for pattern in patterns for count in sizes(keys, pattern) if count > 1]

    def is_faithful(factor: int) -> bool:
        keeps = all(n >= 2 * factor and (n // factor % tp == 0) == (n % tp == 0) for n in counts)
        return keeps and max(counts, default=0) >= 4 * factor

    factor = max(filter(is_faithful, divisors(math.gcd(*counts) or 1)), default=1)
    for pattern in patterns:
        keys = _change(keys, pattern, lambda count: max(count // factor, 1))
    return keys


def _scaled(size: int, factor: float, multiple: int) -> int:
    return max(round(size * factor / multiple), 1) * multiple


def _with_fewer_frequencies(keys: Keys, factor: float) -> Keys:
    """RoPE's lists have an entry for each frequency, or divide the frequencies into sections."""
    made = {k: _with_fewer_frequencies(v, factor) if isinstance(v, dict) else v for k, v in keys.items()}
    for key in ("short_factor", "long_factor"):
        if isinstance(values := keys.get(key), list):
            count = round(len(values) * factor)
            made[key] = [values[index * len(values) // count] for index in range(count)]
    if sections := keys.get("mrope_section"):
        total = round(sum(sections) * factor)
        made["mrope_section"] = [len(share(total, len(sections), index)) for index in range(len(sections))]
    return made


def _narrow_layers(keys: Keys, tp: int, ep: int) -> Keys:
    experts, step = max(sizes(keys, EXPERTS), default=0), math.lcm(ep, 2)
    keys = _change(keys, _FEED_FORWARD, lambda size: min(size, max(32 if experts > 1 else 96, 2 * tp)))
    keys = _change(keys, _SMALL, lambda size: min(size, 16))
    if experts <= (fewer := -(-8 // step) * step):
        return keys
    keys = _change(_change(keys, EXPERTS, lambda _: fewer), EXPERTS_PER_TOKEN, lambda count: min(count, 2))
    return keys | {key: min(keys[key], most) for key, most in _WITH_FEWER_EXPERTS.items() if keys.get(key)}


def _narrow_vocabulary(keys: Keys) -> Keys:
    if (whole := keys.get("vocab_size") or 0) <= VOCABULARY:
        return keys
    keys = _change(keys, _VOCABULARIES, lambda size: min(size, VOCABULARY - 4 * (size < whole)))
    return _move_token_ids(keys, VOCABULARY)


def _move_token_ids(keys: Keys, vocabulary: int) -> Keys:
    """Special tokens go to the ten lowest ids, which the rows of a check leave out."""
    return _change(keys, _TOKEN_IDS, lambda token: token if token < min(vocabulary, 10) else token % 10)


def _shorten(keys: Keys, seq_len: int) -> Keys:
    def threshold(length: int) -> int:
        return min(length, _REACHED) if length <= seq_len else _UNREACHED

    keys = _change(_change(keys, _THRESHOLDS, threshold), _COMPRESSIONS, lambda ratio: min(ratio, 2))
    return _change(keys, _LIMITS, threshold if has_dynamic_rope(keys) else lambda _: _POSITIONS)


def has_dynamic_rope(keys: Keys) -> bool:
    """Dynamic RoPE begins to scale at `max_position_embeddings`, which is then no limit."""
    nested = (value for value in keys.values() if isinstance(value, dict) and not _is_model(value))
    return keys.get("rope_type") == "dynamic" or any(map(has_dynamic_rope, nested))
