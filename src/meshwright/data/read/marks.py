"""The marks with which other trainers' files say that a row, a message or a token is not to be learned."""

from typing import Any

from meshwright.data.read.values import as_list, column_key, is_empty, parsed, show
from meshwright.errors import InputError

LEARN_IF_TRUE = ("weight", "train", "training", "loss", "loss_scale", "loss_mask")
LEARN_IF_FALSE = ("mask", "masked")
RATINGS = ("label", "kto_tag")
"""The columns that say whether a row's answer is a good one."""
TOKEN_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "loss_scale")
"""The columns that hold 1 for each of `input_ids` that is learned, and 0 for the others."""
RANGES = ("train_detail", "training_detail", "segments")
"""The keys that mark ranges of a text's characters."""

_WORDS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}


def truth(value: Any) -> bool | None:
    """The value as true or false, also where a CSV cell spells it. None if it is neither."""
    return _WORDS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def take_mark(fields: dict[str, Any], what: str) -> bool | None:
    """Remove the marks from a message's or a part's fields, and return whether it is learned, if they say."""
    says = []
    for key in (*LEARN_IF_TRUE, *LEARN_IF_FALSE):
        if key in fields:
            value = fields.pop(key)
            if (mark := truth(value)) is None:
                raise InputError(
                    f"{what} has {key} = {show(value)}, but is either learned or not; give 0 or 1"
                )
            says.append(mark == (key in LEARN_IF_TRUE))
    for key in RANGES:
        if key in fields:
            check_ranges(fields.pop(key), f"{key} of {what}")
    return all(says) if says else None


def check_ranges(value: Any, what: str) -> None:
    for entry in as_list(value, what):
        marks = entry.items() if isinstance(entry, dict) else ()
        if any(column_key(key) in (*LEARN_IF_TRUE, "label") and truth(v) is False for key, v in marks):
            raise InputError(
                f"{what} marks a part of the text as not to be learned, but a text is learned whole or not "
                "at all; mark whole messages, or give input_ids with labels"
            )


def excludes_tokens(key: str, value: Any) -> bool:
    """Whether a column is a list of marks for tokens, of which some say not to learn."""
    if key not in (*TOKEN_MASKS, "labels") or is_empty(value):
        return False
    marks = parsed(value)
    return isinstance(marks, list) and (-100 if key == "labels" else 0) in marks
