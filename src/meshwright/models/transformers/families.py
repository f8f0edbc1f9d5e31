"""All that is written for single families. Everything else is found by running a small copy of the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    shared_states: str | None = None
    """The argument of a block that holds keys and values for later blocks. A pipeline sends them on."""
    changes: Mapping[str, Any] = field(default_factory=dict)
    """Keys of the config with which the model is built. An export keeps the source's."""


_SHARES_KEYS = Family(shared_states="shared_kv_states")
FAMILIES = {
    "gemma3n_text": _SHARES_KEYS,
    "gemma4_text": _SHARES_KEYS,
    "gemma4_unified_text": _SHARES_KEYS,
    "rwkv": Family(changes={"rescale_every": 0}),  # Or evaluation would halve some weights in place.
}
"""By the `model_type` of the text model."""


def family_of(model_type: str) -> Family:
    return FAMILIES.get(model_type, Family())
