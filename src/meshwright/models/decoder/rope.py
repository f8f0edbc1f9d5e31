"""Rotary positions. The frequencies are computed from the config, so there is no buffer to initialise."""

import math

import torch
from torch import Tensor

from meshwright.models.spec.architecture import Rope


def frequencies(rope: Rope, head_dim: int) -> tuple[Tensor, float]:
    """Each pair of features' angle for one position, on the host, and the factor on cos and sin."""
    base = 1.0 / rope.rope_theta ** (torch.arange(0, head_dim, 2, device="cpu").float() / head_dim)
    context = rope.original_max_position_embeddings
    if rope.rope_type == "default":
        return base, 1.0
    if rope.rope_type == "linear":
        return base / rope.factor, 1.0
    # Llama 3 and YaRN keep the fast frequencies, divide the slow ones by the factor, and blend in between.
    if rope.rope_type == "llama3":
        turns = context * base / (2 * math.pi)
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        return torch.lerp(base / rope.factor, base, kept), 1.0

    def pair_that_turns(times: float) -> float:  # YaRN, arXiv:2309.00071.
        return head_dim * math.log(context / (times * 2 * math.pi)) / (2 * math.log(rope.rope_theta))

    low, high = pair_that_turns(rope.beta_fast), pair_that_turns(rope.beta_slow)
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    divided = ((torch.arange(head_dim // 2, device="cpu") - low) / ((high - low) or 0.001)).clamp(0, 1)
    return torch.lerp(base, base / rope.factor, divided), _yarn_scale(rope)


def _yarn_scale(rope: Rope) -> float:
    def scale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope.factor, 1))

    if rope.attention_factor is not None:
        return rope.attention_factor
    return (
        scale(rope.mscale) / scale(rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else scale(1)
    )
