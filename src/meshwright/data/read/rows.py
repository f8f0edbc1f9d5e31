"""Reading a row as text, ids or a conversation."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from meshwright.config.data import RESERVED_OPTIONS, Columns
from meshwright.data.conversation import Conversation, Message
from meshwright.data.read import marks
from meshwright.data.read.columns import MARKS, PASSAGES, choose_reading, is_checked, split_row
from meshwright.data.read.messages import ONLY_TEXT, is_padded, pair_results, read_messages, read_tools
from meshwright.data.read.values import (
    as_list,
    as_object,
    as_text,
    column_key,
    is_empty,
    parsed,
    show,
    without_padding,
)
from meshwright.data.remarks import Remarks
from meshwright.errors import InputError

IGNORE = -100
MAX_ID = 2**31 - 1


@dataclass(frozen=True)
class Ids:
    ids: np.ndarray
    labels: np.ndarray | None


def parse_row(row: Any, columns: Columns | None, remarks: Remarks) -> str | Ids | Conversation | None:
    """Read a row as text, ids or a conversation, or as None if it is marked as not to be learned.

    The caller adds the file and line to an error.
    """
    reading = choose_reading(row, columns, "documents")
    values, others = split_row(row, reading)
    if others and not is_learned(others, values, columns, remarks):
        return None
    if "text" in values:
        return as_text(values["text"], "text")
    if "input_ids" in values:
        return _ids(values)
    is_instruction = column_key(reading.required[0]) == "instruction"
    conversation = read_conversation(values, is_instruction, remarks)
    remarks.unused.update(reading.used[meaning] for meaning in values)
    return conversation


def is_learned(
    others: dict[str, Any], values: dict[str, Any], columns: Columns | None, remarks: Remarks
) -> bool:
    """Obey or refuse the marks and media in a row's other columns, and record the rest as unused."""
    learned, has_answer = True, "messages" in values or "prompt" in values
    for name, value in others.items():
        key = column_key(name)
        if not is_checked(key, columns):
            remarks.unused.add(name)
            continue
        mark = marks.truth(value)
        if key not in MARKS and not is_empty(parsed(value)):
            raise InputError(
                f"the row has {name}, and {ONLY_TEXT}; to learn its text alone, name that in data.columns"
            )
        if key in marks.RATINGS and mark is False:
            # A class of a text is no rating, and neither is a 0 beside columns that the job names.
            is_false = str(value).strip().lower() == "false"
            if (is_false or has_answer) if columns is None else (is_false and has_answer):
                raise InputError(
                    f"{name} = {value} rates this row as bad, and it would be learned. Good and bad answers "
                    'are data for task.name = "kto"; for this task, remove the bad rows, or the column if it '
                    "means something else"
                )
        if key in marks.RANGES and isinstance(parsed(value), list):
            marks.check_ranges(value, name)
        if marks.excludes_tokens(key, value) and (has_answer or columns is None):
            raise InputError(f"{name} marks tokens as not to be learned, which needs input_ids beside it")
        if key in marks.LEARN_IF_TRUE and mark is False:
            learned = False
            remarks.notes.add("marked")
        elif not (mark and key in (*marks.LEARN_IF_TRUE, *marks.RATINGS)):
            remarks.unused.add(name)
    return learned


def read_conversation(
    values: dict[str, Any], is_instruction: bool, remarks: Remarks, learns_history: bool = True
) -> Conversation:
    """Read a conversation, and remove from `values` the columns that it is made of."""
    exchange = False
    if "messages" in values:
        turns = as_list(values.pop("messages"), "messages")
        padded = is_padded(turns)
        messages = read_messages(turns, 1, padded, remarks)
    else:
        earlier = _history(values.pop("history", None))
        prompt, completion = values.pop("prompt"), values.pop("completion")
        if isinstance(prompt, str) and spells_messages(prompt):
            prompt = parsed(prompt)
            completion = parsed(completion) if spells_messages(completion) else completion
        exchange = not (earlier or isinstance(prompt, list | dict) or isinstance(completion, list | dict))
        if not isinstance(prompt, list | dict):
            prompt = [{"role": "user", "content": _with_passages(prompt, values, is_instruction)}]
        if not isinstance(completion, list | dict):
            completion = [{"role": "assistant", "content": as_text(completion, "completion")}]
        asked, answers = as_list(prompt, "prompt"), as_list(completion, "completion")
        padded = is_padded(asked + answers)
        messages = read_messages(earlier + asked, 1, padded, remarks)
        for message in messages[len(earlier) if learns_history else 0 :]:
            message.learned = False
        messages += read_messages(answers, len(earlier + asked) + 1, padded, remarks)
    if not any(message.role == "assistant" for message in messages):
        raise InputError("the conversation has no turn by the assistant, so nothing to learn")
    pair_results(messages)
    conversation = Conversation(messages, exchange=exchange)
    if values:
        _add_columns(conversation, values, padded)
    return conversation


def _add_columns(conversation: Conversation, values: dict[str, Any], padded: bool) -> None:
    """Move a row's system text, tools and options from `values` to its conversation."""
    messages = conversation.messages
    for name in ("system", "system_prompt"):
        if name in values and messages[0].role != "system":
            messages.insert(0, Message("system", as_text(values[name], name), number=0))
        if name in values and messages[0].content == as_text(values[name], name):
            del values[name]
    for name in ("tools", "functions"):
        if name in values and not conversation.tools:
            conversation.tools = read_tools(values.pop(name), padded)
    conversation.exchange &= not conversation.tools
    if (options := parsed(values.pop("chat_template_kwargs", None))) is not None:
        options = without_padding(as_object(options, "chat_template_kwargs"))
        conversation.options = {key: value for key, value in options.items() if value is not None}
        if reserved := sorted(RESERVED_OPTIONS & conversation.options.keys()):
            raise InputError(f"chat_template_kwargs may not set {reserved[0]}")


def _history(value: Any) -> list[dict[str, Any]]:
    turns = []
    for pair in as_list(value, "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise InputError(f"history must hold [question, answer] pairs, not {show(pair)}")
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return turns


def spells_messages(value: Any) -> bool:
    """Whether a string is a list of messages as JSON, as a CSV cell holds one."""
    turns = parsed(value) if isinstance(value, str) and value.startswith("[") else None
    if not turns or not isinstance(turns, list):
        return False
    return all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns)


def _with_passages(prompt: Any, values: dict[str, Any], is_instruction: bool) -> str:
    """The prompt and then its passages, which are removed from `values`."""
    texts = [as_text(prompt, "prompt")]
    for name in PASSAGES:
        if name in values:
            value = values.pop(name)
            passages = [as_text(item, name) for item in (value if isinstance(value, list) else [value])]
            # A prompt is often made from the passage beside it. An instruction's input is always added.
            always = is_instruction and name in ("input", "context")
            texts += [passage for passage in passages if always or passage not in texts[0]]
    return "\n\n".join(filter(None, texts))


def _ids(values: dict[str, Any]) -> Ids:
    columns = {name: read_ids(value, name) for name, value in values.items()}
    ids = columns["input_ids"]
    for name, column in columns.items():
        if len(column) != len(ids):
            raise InputError(
                f"{name} has {len(column)} values and input_ids has {len(ids)}; they must line up"
            )
    labels = columns.get("labels")
    for name in marks.TOKEN_MASKS:
        if name in columns and not columns[name].all():
            labels = np.where(columns[name], ids if labels is None else labels, IGNORE)
    real = columns["attention_mask"] != 0 if "attention_mask" in columns else slice(None)
    return Ids(ids[real], None if labels is None else labels[real])


def read_ids(value: Any, column: str) -> np.ndarray:
    """A column of ids, labels or marks for tokens."""
    values = as_list(value, column)
    if column in marks.TOKEN_MASKS:
        if wrong := [mark for mark in values if mark not in (0, 1)]:
            raise InputError(f"{column} holds {show(wrong[0])}, but a token is learned or not; give 0 or 1")
    elif not set(map(type, values)) <= ({int, bool} if column == "attention_mask" else {int}):
        raise InputError(
            f"{column} must hold integers, not {show(next(v for v in values if type(v) is not int))}"
        )
    try:
        ids = np.array(values, np.int64)
    except OverflowError:
        raise InputError(f"{column} holds an id above {MAX_ID}") from None
    for wrong in ids[(ids > MAX_ID) | ((ids < 0) & ((ids != IGNORE) | (column != "labels")))][:1]:
        raise InputError(f"{column} holds {wrong}; ids run from 0 to {MAX_ID}, and a label may be {IGNORE}")
    return ids
