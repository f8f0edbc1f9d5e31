"""A job cut down to fit one machine, in a way that keeps its layout's arithmetic."""

import math
from typing import Any

from meshwright.config import Config
from meshwright.config.architecture import known_keys
from meshwright.config.batches import plan_batches
from meshwright.errors import InputError
from meshwright.models.decoder.provider import DecoderProvider
from meshwright.train.resolve import resolve

MAX_LENGTH = 128


def shrink(config: Config, nproc: int) -> Config:
    """Narrower, shallower, shorter and from random weights. The data, vocabulary and layout stay."""
    resolved = resolve(config, nproc, progress=True, fetch=False)
    if not isinstance(resolved.provider, DecoderProvider):
        raise InputError(f"--shrink needs the built-in decoder, not {resolved.provider.describe()}.")
    config, arch, layout = resolved.config, resolved.provider.arch, config.distributed.resolve(nproc)
    # The same remainders as before, so that what was uneven stays uneven.
    common = math.gcd(arch.heads // layout.tp, arch.kv_heads // math.gcd(arch.kv_heads, layout.tp))
    split = layout.pp_split and [min(count, 2) for count in layout.pp_split]
    least = max(layout.stage_count + 1, arch.sparse_layers[0] + 1 if arch.sparse_layers else 0)
    layers = sum(split) if split and layout.pp > 1 else min(arch.layers, least)
    changes: dict[str, Any] = {
        "num_hidden_layers": layers,
        "hidden_size": min(arch.hidden_size, 64),
        "intermediate_size": min(arch.intermediate_size, 32 * layout.tp + arch.intermediate_size % layout.tp),
        "num_attention_heads": arch.heads // common,
        "num_key_value_heads": arch.kv_heads // common,
        "head_dim": min(arch.head_dim, 16),
    }
    keys = resolved.provider.config
    if keys.get("layer_types"):
        changes["layer_types"] = keys["layer_types"][:layers]
    if any(arch.windows):
        changes["sliding_window"] = min(*filter(None, arch.windows), MAX_LENGTH // 4)
    if arch.experts:
        experts = min(arch.experts, layout.ep * max(-(-8 // layout.ep), 2))
        changes |= {"num_experts": experts, "num_local_experts": experts}
        changes["num_experts_per_tok"] = min(arch.top_k, max(experts // 2, 1))
        if arch.model_type == "qwen3_moe":
            changes["moe_intermediate_size"] = min(arch.expert_size, 32)
    known = known_keys(arch.model_type)
    model = {
        "source": None,
        "revision": None,
        "config": {k: v for k, v in keys.items() if k in known} | changes,
    }

    plan = plan_batches(config.train.global_batch_size, config.train.micro_batch_size, layout)
    size, rows = config.train.global_batch_size, min(plan.rows, 2)
    train = {"steps": resolved.total_steps, "epochs": None, "tokens": None, "micro_batch_size": rows}
    train["global_batch_size"] = min(size, layout.dp * rows * max(layout.stage_count, 2) + size % layout.dp)
    data: dict[str, Any] = {"seq_len": min(config.data.seq_len, MAX_LENGTH), "overlong": "truncate"}
    if config.data.tokenizer is None and resolved.tokenizer is not None:
        data["tokenizer"] = config.model.source
    data = data if resolved.datasets.corpus else {}
    return config.replace(model=model, train=train, data=data, distributed={"pp_split": split})
