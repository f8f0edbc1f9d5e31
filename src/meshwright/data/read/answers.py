"""Reading a row whose answers are rated: a pair of a chosen and a rejected one, or one with a label."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from meshwright.config.data import Columns
from meshwright.config.task import RowKind
from meshwright.data.conversation import Conversation
from meshwright.data.read import marks
from meshwright.data.read.columns import choose_reading, split_row
from meshwright.data.read.messages import is_padded, read_messages
from meshwright.data.read.rows import IGNORE, Ids, is_learned, read_conversation, read_ids, spells_messages
from meshwright.data.read.values import as_list, as_text, column_key, is_empty, parsed, show
from meshwright.data.remarks import Remarks
from meshwright.errors import InputError


@dataclass(frozen=True)
class Rated:
    answers: list[str | Ids | Conversation]
    """Each with its prompt. In text, and in ids without labels, the prompt is what the two share."""
    value: float
    """A pair's margin, or the label as 1 or 0."""


def parse_rated(row: Any, columns: Columns | None, kind: RowKind, remarks: Remarks) -> Rated | None:
    """None if the row is marked as not to be learned. The caller adds the file and line to an error."""
    reading = choose_reading(row, columns, kind)
    values, others = split_row(row, reading)
    ratings = {name for name in others if column_key(name) in marks.RATINGS}
    remarks.unused |= ratings
    if not is_learned(
        {name: v for name, v in others.items() if name not in ratings}, values, columns, remarks
    ):
        return None
    value = _margin(values.pop("margin", 0)) if kind == "pairs" else _label(values.pop("label"))
    is_instruction = column_key(reading.required[0]) == "instruction"
    answers: list[Any]
    if ids := [name for name in ("chosen_ids", "rejected_ids", "completion_ids") if name in values]:
        prompt = values.pop("prompt_ids", None)
        answers = [_with_prompt(prompt, values.pop(name), name) for name in ids]
    elif kind == "pairs":
        answers = _pair(values, is_instruction, remarks)
    elif "messages" in values:
        answers = list(read_conversation(values, is_instruction, remarks).to_learn("last"))
    else:
        answers = [read_conversation(values, is_instruction, remarks)]
    remarks.unused.update(reading.used[meaning] for meaning in values)
    return Rated(answers, value)


def _margin(value: Any) -> float:
    number = parsed(value)
    if isinstance(number, bool) or not isinstance(number, int | float) or not abs(number) < 1e30:
        raise InputError(f"margin must be a finite number, not {show(value)}")
    return float(number)


def _label(value: Any) -> float:
    if (is_good := marks.truth(value)) is None:
        raise InputError(f"label must be true or false (or 1 or 0), not {show(value)}")
    return float(is_good)


def _with_prompt(prompt: Any, answer: Any, name: str) -> Ids:
    asked, answered = read_ids(prompt, "prompt_ids"), read_ids(answer, name)
    if not len(asked) and name != "completion_ids":
        return Ids(answered, None)
    return Ids(np.concatenate([asked, answered]), np.concatenate([np.full_like(asked, IGNORE), answered]))


def _pair(values: dict[str, Any], is_instruction: bool, remarks: Remarks) -> list[Any]:
    """Read both answers, and remove from `values` the columns that they are made of."""
    answers = [_as_messages(values.pop(name), name) for name in ("chosen", "rejected")]
    prompt = _as_messages(values.pop("prompt", ""), "prompt")
    if all(isinstance(answer, list) for answer in answers) and _hold_the_prompt(answers, prompt):
        shared = 0
        while shared < min(map(len, answers)) - 1 and answers[0][shared] == answers[1][shared]:
            shared += 1
        prompt, answers = answers[0][:shared], [answer[shared:] for answer in answers]
        if not shared:
            remarks.notes.add("no_prompt")
    elif is_empty(prompt):
        chosen, rejected = as_text(answers[0], "chosen"), as_text(answers[1], "rejected")
        if chosen and rejected and chosen.partition(" ")[0] != rejected.partition(" ")[0]:
            remarks.notes.add("no_prompt")
        return [chosen, rejected]
    rows = [values | {"prompt": prompt, "completion": answer} for answer in answers]
    conversations = [read_conversation(row, is_instruction, remarks) for row in rows]
    for meaning in values.keys() - rows[0].keys():
        del values[meaning]
    # Both go through the chat template if either must.
    conversations[0].exchange = conversations[1].exchange = all(c.exchange for c in conversations)
    return conversations


def _as_messages(value: Any, what: str) -> Any:
    """A list of messages, however the file holds it, or else text."""
    if isinstance(value, str) and spells_messages(f"[{value}]" if value.startswith("{") else value):
        value = parsed(value)
    if not isinstance(value, list | dict):
        return as_text(value, what)
    is_one = isinstance(value, dict) and any(isinstance(value.get(key), str) for key in ("role", "from"))
    return [value] if is_one else as_list(value, what)


def _hold_the_prompt(answers: list[Any], prompt: Any) -> bool:
    """Whether the answers are whole conversations. Many datasets repeat their prompt in a column too."""
    if is_empty(prompt):
        return True
    if isinstance(prompt, list):
        return all(answer[:1] == prompt[:1] for answer in answers)
    turns = (read_messages(answer, 1, is_padded(answer), Remarks()) for answer in answers)
    return all(m and m[0].role != "assistant" and any(t.role == "user" for t in m) for m in turns)
