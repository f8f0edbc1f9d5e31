"""Reading a row whose answers are rated: a pair of a chosen and a rejected one, or one with a label."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from meshwright.config.data import Columns
from meshwright.config.task import RowKind
from meshwright.data.conversation import Conversation, Message
from meshwright.data.read import marks
from meshwright.data.read.columns import PASSAGES, choose_reading, split_row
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
    """None if the row is marked as not to be learned, or has an empty answer.

    The caller adds the file and line to an error.
    """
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
        answers = [read_conversation(values, is_instruction, remarks, learns_history=False)]
    remarks.unused.update(reading.used[meaning] for meaning in values)
    is_blank = any(isinstance(answer, Conversation) and _says_nothing(answer) for answer in answers)
    return None if is_blank else Rated(answers, value)


def _says_nothing(answer: Conversation) -> bool:
    return not any(m.learned and (m.content.strip() or m.reasoning or m.calls) for m in answer.messages)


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
    is_asked = not is_empty(prompt) or not values.keys().isdisjoint(PASSAGES)
    if all(isinstance(answer, list) for answer in answers) and (not is_asked or _repeat(answers, prompt)):
        prompt, answers = _split_off_prompt(answers, prompt, remarks)
    elif isinstance(prompt, list) and prompt and _turns(prompt)[-1].role == "assistant":
        if not all(isinstance(a, list) and a and _turns(a)[0].role != "assistant" for a in answers):
            raise InputError(
                "the prompt ends with an answer of the assistant, and chosen and rejected would follow it; "
                "end the prompt with the question"
            )
    elif not is_asked:
        chosen, rejected = as_text(answers[0], "chosen"), as_text(answers[1], "rejected")
        if chosen and rejected and chosen.partition(" ")[0] != rejected.partition(" ")[0]:
            remarks.notes.add("no_prompt")
        return [chosen, rejected]
    rows = [values | {"prompt": prompt, "completion": answer} for answer in answers]
    conversations = [read_conversation(row, is_instruction, remarks, learns_history=False) for row in rows]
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


def _turns(messages: list[Any]) -> list[Message]:
    """One for each of the `messages`, without what only its spelling or its place decides."""
    padded = is_padded(messages)
    turns = (read_messages([raw], number, padded, Remarks())[0] for number, raw in enumerate(messages, 1))
    return [replace(turn, number=0, extra={}) for turn in turns]


def _repeat(answers: list[Any], prompt: Any) -> bool:
    """Whether the answers are whole conversations. Many datasets repeat their prompt in a column too."""
    turns = [_turns(answer) for answer in answers]
    if isinstance(prompt, list):
        asked = _turns(prompt)
        first = [[turn for turn in some if turn.role != "system"][:1] for some in (asked, *turns)]
        return all(some[:1] == asked[:1] for some in turns) or all(f and f == first[0] for f in first)
    return all(m and m[0].role != "assistant" and any(t.role == "user" for t in m) for m in turns)


def _split_off_prompt(answers: list[Any], prompt: Any, remarks: Remarks) -> tuple[list[Any], list[Any]]:
    """The messages that two conversations share, and the rest of each. A `prompt` may add a system text."""
    turns, shared = [_turns(answer) for answer in answers], 0
    while shared < min(map(len, turns)) - 1 and turns[0][shared] == turns[1][shared]:
        shared += 1
    if not shared or any(some[shared].role != "assistant" for some in turns):
        remarks.notes.add("no_prompt")
    lacks_system = isinstance(prompt, list) and not any(t.role == "system" for t in turns[0][:1])
    system = prompt[:1] if lacks_system and prompt and _turns(prompt)[0].role == "system" else []
    return system + answers[0][:shared], [answer[shared:] for answer in answers]
