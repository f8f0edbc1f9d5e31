"""The kinds of row, and the columns that datasets use for each."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from meshwright.config.data import RESERVED_OPTIONS, Columns
from meshwright.data.conversation import Conversation, Message
from meshwright.data.read import marks
from meshwright.data.read.messages import MEDIA, ONLY_TEXT, is_padded, pair_results, read_messages, read_tools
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

# The columns that make a row, by what each means. The first entry that a row has wins.
_SPELLINGS: tuple[dict[str, str], ...] = (
    {"input_ids": "input_ids"},
    {"messages": "messages"},
    {"messages": "conversations"},
    {"messages": "conversation"},
    {"prompt": "prompt", "completion": "completion"},
    {"prompt": "prompt", "completion": "response"},
    {"prompt": "instruction", "completion": "output"},
    {"prompt": "instruction", "completion": "response"},
    {"text": "text"},
    {"prompt": "question", "completion": "answer"},
    {"prompt": "question", "completion": "response"},
    {"prompt": "query", "completion": "response"},
)
_PASSAGES = ("input", "context", "contexts", "passage", "passages", "paragraph", "article", "document")
_FOR_TEMPLATE = ("system", "system_prompt", "tools", "functions", "chat_template_kwargs")
# The optional columns of each kind of row. Those of a prompt are not used if `data.columns` names it.
_EXTRAS = {
    "input_ids": ("labels", "attention_mask", *marks.TOKEN_MASKS),
    "messages": _FOR_TEMPLATE,
    "prompt": _FOR_TEMPLATE,
    "text": (),
}
_PROMPT_EXTRAS = (*_PASSAGES, "history")
_MARKS = {*marks.LEARN_IF_TRUE, *marks.RATINGS, *marks.TOKEN_MASKS, *marks.RANGES, "labels"}


@dataclass(frozen=True)
class Ids:
    ids: np.ndarray
    labels: np.ndarray | None


def expected_columns(columns: Columns | None) -> str:
    if columns is not None:
        return (
            f"data.columns asks for {' and '.join(map(repr, columns.model_dump(exclude_none=True).values()))}"
        )
    return (
        "A row needs text, messages, prompt and completion, or input_ids; "
        'name other columns with, for example, data.columns = {text = "body"}'
    )


def columns_used(
    names: Iterable[str], columns: Columns | None, every_kind: bool = False
) -> Mapping[str, str]:
    """Which of `names` make a row, by meaning; empty if they make none.

    With `every_kind`, all that `parse_row` may look at in any row, each under its own name.
    """
    names = tuple(names)
    readings = _readings(names, columns)
    if not (every_kind and readings):
        return readings[0].used if readings else {}
    wanted = {name for reading in readings for name in reading.used.values()}
    return {name: name for name in names if name in wanted or _is_checked(column_key(name), columns)}


def _is_checked(key: str, columns: Columns | None) -> bool:
    return key in _MARKS or (columns is None and bool(MEDIA.fullmatch(key)))


@dataclass(frozen=True)
class _Reading:
    """One way to read a row that has certain columns."""

    required: tuple[str, ...]
    used: dict[str, str]
    """The required and the optional columns, by meaning."""
    others: tuple[str, ...]


@functools.lru_cache(64)
def _readings(names: tuple[str, ...], columns: Columns | None) -> list[_Reading]:
    exact = {name: name for name in names}
    known = {column_key(name): name for name in names} | exact
    readings = []
    for spelling in _SPELLINGS if columns is None else (columns.model_dump(exclude_none=True),):
        wanted = {meaning: name if name in exact else column_key(name) for meaning, name in spelling.items()}
        if not all(name in known for name in wanted.values()):
            continue
        used = {meaning: known[name] for meaning, name in wanted.items()}
        required, kind = tuple(used.values()), next(iter(used))
        extras = _EXTRAS[kind] + (_PROMPT_EXTRAS if kind == "prompt" and columns is None else ())
        used = {name: known[name] for name in extras if name in known and known[name] not in required} | used
        readings.append(_Reading(required, used, tuple(name for name in names if name not in used.values())))
    return readings


def parse_row(row: Any, columns: Columns | None, remarks: Remarks) -> str | Ids | Conversation | None:
    """Read a row as text, ids or a conversation, or as None if it is marked as not to be learned.

    The caller adds the file and line to an error.
    """
    if not isinstance(row, dict):
        raise InputError(f'a row must be an object such as {{"text": "..."}}, not {show(row)}')
    reading = _choose(row, columns)
    values = {
        meaning: row[name]
        for meaning, name in reading.used.items()
        if name in reading.required or not is_empty(row[name])
    }
    others = {name: row[name] for name in reading.others if not is_empty(row[name])}
    if others and not _is_learned(others, values, columns, remarks):
        return None
    if "text" in values:
        return as_text(values["text"], "text")
    if "input_ids" in values:
        return _ids(values)
    is_instruction = column_key(reading.required[0]) == "instruction"
    conversation = _conversation(values, is_instruction, remarks)
    remarks.unused.update(reading.used[meaning] for meaning in values)
    return conversation


def _choose(row: dict[str, Any], columns: Columns | None) -> _Reading:
    """The first reading whose columns hold something. A table gives a row the columns of the other kinds."""
    readings = _readings(tuple(row), columns)
    if not readings:
        raise InputError(f"the row has the keys {show(list(row))}. {expected_columns(columns)}")
    nulls: list[str] = []
    for reading in readings:
        if all(is_empty(row[name]) for name in reading.required):
            continue
        if nulls and "text" in reading.used:  # A prompt whose answer is missing does not become a document.
            raise InputError(f"{nulls[0]} is null")
        missing = [name for name in reading.required if row[name] is None]
        if not missing:
            return reading
        nulls += missing
    complete = [reading for reading in readings if all(row[name] is not None for name in reading.required)]
    if nulls or not complete:
        raise InputError(f"{(nulls or [n for n in readings[0].required if row[n] is None])[0]} is null")
    return complete[0]


def _is_learned(
    others: dict[str, Any], values: dict[str, Any], columns: Columns | None, remarks: Remarks
) -> bool:
    """Obey or refuse the marks and media in a row's other columns, and record the rest as unused."""
    learned, has_answer = True, "messages" in values or "prompt" in values
    for name, value in others.items():
        key = column_key(name)
        if not _is_checked(key, columns):
            remarks.unused.add(name)
            continue
        mark = marks.truth(value)
        if key not in _MARKS and not is_empty(parsed(value)):
            raise InputError(
                f"the row has {name}, and {ONLY_TEXT}; to learn its text alone, name that in data.columns"
            )
        if key in marks.RATINGS and mark is False:
            # A class of a text is no rating, and neither is a 0 beside columns that the job names.
            is_false = str(value).strip().lower() == "false"
            if (is_false or has_answer) if columns is None else (is_false and has_answer):
                raise InputError(
                    f"{name} = {value} rates this row as bad, and it would be learned. Good and bad answers "
                    "are data for a KTO task; for this task, remove the bad rows, or the column if it means "
                    "something else"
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


def _conversation(values: dict[str, Any], is_instruction: bool, remarks: Remarks) -> Conversation:
    """Read a conversation, and remove from `values` the columns that it is made of."""
    exchange = False
    if "messages" in values:
        turns = as_list(values.pop("messages"), "messages")
        padded = is_padded(turns)
        messages = read_messages(turns, 1, padded, remarks)
    else:
        earlier = _history(values.pop("history", None))
        prompt, completion = values.pop("prompt"), values.pop("completion")
        if isinstance(prompt, str) and _spells_messages(prompt):
            prompt = parsed(prompt)
            completion = parsed(completion) if _spells_messages(completion) else completion
        exchange = not (earlier or isinstance(prompt, list | dict) or isinstance(completion, list | dict))
        if not isinstance(prompt, list | dict):
            prompt = [{"role": "user", "content": _with_passages(prompt, values, is_instruction)}]
        if not isinstance(completion, list | dict):
            completion = [{"role": "assistant", "content": as_text(completion, "completion")}]
        asked, answers = as_list(prompt, "prompt"), as_list(completion, "completion")
        padded = is_padded(asked + answers)
        messages = read_messages(earlier + asked, 1, padded, remarks)
        for message in messages[len(earlier) :]:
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


def _spells_messages(value: Any) -> bool:
    """Whether a string is a list of messages as JSON, as a CSV cell holds one."""
    turns = parsed(value) if isinstance(value, str) and value.startswith("[") else None
    if not turns or not isinstance(turns, list):
        return False
    return all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns)


def _with_passages(prompt: Any, values: dict[str, Any], is_instruction: bool) -> str:
    """The prompt and then its passages, which are removed from `values`."""
    texts = [as_text(prompt, "prompt")]
    for name in _PASSAGES:
        if name in values:
            value = values.pop(name)
            passages = [as_text(item, name) for item in (value if isinstance(value, list) else [value])]
            # A prompt is often made from the passage beside it. An instruction's input is always added.
            always = is_instruction and name in ("input", "context")
            texts += [passage for passage in passages if always or passage not in texts[0]]
    return "\n\n".join(filter(None, texts))


def _ids(values: dict[str, Any]) -> Ids:
    columns = {name: _integers(value, name) for name, value in values.items()}
    ids = columns["input_ids"]
    for name, column in columns.items():
        if len(column) != len(ids):
            raise InputError(
                f"{name} has {len(column)} values and input_ids has {len(ids)}; they must line up"
            )
        wrong = column[(column > MAX_ID) | ((column < 0) & ((column != IGNORE) | (name != "labels")))]
        if len(wrong):
            raise InputError(
                f"{name} holds {wrong[0]}; ids run from 0 to {MAX_ID}, and a label may be {IGNORE}"
            )
    labels = columns.get("labels")
    for name in marks.TOKEN_MASKS:
        if name in columns and not columns[name].all():
            labels = np.where(columns[name], ids if labels is None else labels, IGNORE)
    real = columns["attention_mask"] != 0 if "attention_mask" in columns else slice(None)
    return Ids(ids[real], None if labels is None else labels[real])


def _integers(value: Any, column: str) -> np.ndarray:
    values = as_list(value, column)
    if column in marks.TOKEN_MASKS:
        if wrong := [mark for mark in values if mark not in (0, 1)]:
            raise InputError(f"{column} holds {show(wrong[0])}, but a token is learned or not; give 0 or 1")
    elif not set(map(type, values)) <= ({int, bool} if column == "attention_mask" else {int}):
        raise InputError(
            f"{column} must hold integers, not {show(next(v for v in values if type(v) is not int))}"
        )
    try:
        return np.array(values, np.int64)
    except OverflowError:
        raise InputError(f"{column} holds an id above {MAX_ID}") from None
