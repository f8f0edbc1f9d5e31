"""A four-layer config of any causal model type, with the traits that its published models have."""

import re

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from meshwright.models.transformers.narrow import narrow

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LAYERS = 4
DEPTH = re.compile(r"(num_hidden|n|num|(num_)?(en|de)coder)_layers?|num_blocks")
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
MUP = {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5}
INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 8}

# What a class's defaults lack, or what four layers need.
TRAITS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "layer_types": [SLIDING, FULL] * 2,
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [24, 20, 20]}
            for kind in (SLIDING, FULL)
        },
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 8},
        "ffn_config": {"moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {  # Its file counts attention and the feed-forward layer apart.
        **{"n_input_layers": 2, "n_recurrent_layers": 4, "n_output_layers": 2, "num_hidden_layers": 8},
        "layer_types": [FULL, "mlp"] * 4,
    },
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon": {"num_attention_heads": 8, "num_kv_heads": 8, "hidden_size": 512},
    "falcon_h1": {"lm_head_multiplier": 0.5},
    "flex_olmo": {"num_experts": 8},
    "gemma3_text": {"layer_types": [SLIDING, FULL] * 2},
    "gemma3n_text": {"layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2},
    "gemma4_text": {
        "num_kv_shared_layers": 2,
        "final_logit_softcapping": 30.0,
        "layer_types": [SLIDING, FULL] * 2,
    },
    "gemma4_unified_text": {"layer_types": [SLIDING, FULL] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite": MUP,
    "granitemoe": MUP,
    "granitemoehybrid": MUP | {"layer_types": [LINEAR, FULL] * 2},
    "granitemoeshared": MUP | {"shared_intermediate_size": 32},
    "hrm_text": {"num_layers_per_stack": 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 8, "moe_topk": 2},
    "inkling2_loop_text": {
        "loop_layer_index_start": 2,
        "loop_layer_index_end": 4,
        "n_layers_per_attn_res_block": 2,
    },
    "inkling2_text": {"n_layers_per_attn_res_block": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kolibri1_1": {
        "index_layers": [1],
        "kv_source_layers": [0, 1, 2, 1],
        "layer_types": [SLIDING, "indexed_attention"] * 2,
        "index_compression": 2,
        "index_num_sink_tokens": 1,
    },
    "lfm2": {"full_attn_idxs": [1, 3], "layer_types": ["conv", FULL] * 2},
    "lfm2_moe": {"layer_types": ["conv", FULL] * 2},
    "longcat_flash": {"num_layers": 2},
    "ministral": {"head_dim": 128},
    "mllama_text_model": {"cross_attention_layers": [2]},
    "nemotron": {"num_key_value_heads": 24},
    "qwen4_exp_text": INDEXER | {"indexer_compress_ratio": 4},
    "reformer": {"attn_layers": ["local"] * 4, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": [LINEAR, "hybrid"] * 2, "use_mamba_kernels": False},
    "zamba2": {"layers_block_type": [LINEAR, "hybrid"] * 2, "hybrid_layer_ids": [1, 3]},
}
AT_MOST = {
    "first_k_dense_replace": 1,
    "num_dense_layers": 1,
    "max_window_layers": 2,
    "num_kv_shared_layers": 0,
}


def tiny_keys(model_type, tp=1, ep=1, **changes):
    """The keys of its `config.json`. `changes` go to the text model, before it is narrowed."""
    kind = transformers.CONFIG_MAPPING[model_type]
    keys = _shallow(kind().to_dict(), changes)
    return narrow(keys, seq_len=1 << 30, tp=tp, ep=ep)


def _shallow(keys, changes):
    parts = {
        key: _shallow(value, changes if key == "text_config" else {})
        for key, value in keys.items()
        if isinstance(value, dict) and "model_type" in value
    }
    depth = next((value for key, value in keys.items() if DEPTH.fullmatch(key) and type(value) is int), 0)
    made = {key: _without_noise(key, value) for key, value in keys.items()} | parts
    made |= {key: min(made[key], LAYERS) for key in made if DEPTH.fullmatch(key) and type(made[key]) is int}
    made |= {key: min(made[key], most) for key, most in AT_MOST.items() if made.get(key)}
    lists = {key: value for key, value in keys.items() if isinstance(value, list) and len(value) == depth}
    lists.pop("moe_layers", None)
    kept = _one_of_each_kind([[str(values[layer]) for values in lists.values()] for layer in range(depth)])
    if depth > LAYERS:
        made |= {key: [values[layer] for layer in kept] for key, values in lists.items()}
    made |= {"is_decoder": True} if "is_decoder" in made else {}
    traits = TRAITS.get(keys["model_type"], {}) | ({} if "text_config" in parts else changes)
    made |= {key: parts[key] | value if key in parts else value for key, value in traits.items()}
    if by_layer := {int(layer): sizes for layer, sizes in (keys.get("per_layer_config") or {}).items()}:
        if "layer_types" in traits:
            kept = [keys["layer_types"].index(kind) for kind in traits["layer_types"]]
        made["per_layer_config"] = {
            str(new): by_layer[old] for new, old in enumerate(kept) if old in by_layer
        }
    return made


def _without_noise(key, value):
    return 0.0 if type(value) is float and re.search("drop|jitter|noise", key) else value


def _one_of_each_kind(kinds):
    firsts = sorted({kinds.index(kind) for kind in kinds})[:LAYERS]
    return sorted([*firsts, *(layer for layer in range(len(kinds)) if layer not in firsts)][:LAYERS])
