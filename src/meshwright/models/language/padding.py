"""The condition on which a causal model can do without an attention mask."""

from typing import Any

from meshwright.errors import InputError


def require_padding_last(attention_mask: Any) -> None:
    """Refuse padding that a real token would see. The mask is an array, a tensor or None."""
    if attention_mask is not None and ((attention_mask[:, :-1] == 0) & (attention_mask[:, 1:] != 0)).any():
        raise InputError(
            "attention_mask has padding before a real token, which only the built-in decoder can skip; "
            "pad on the right."
        )
