"""The kinds of row, and the spellings of each that datasets use."""

import functools
import json
import math
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from meshwright.config.data import Columns
from meshwright.data.tokenizers.base import Message
from meshwright.errors import InputError

IGNORE = -100
MAX_ID = 2**31 - 1
MAX_MESSAGES = 1000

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
)
# The optional columns of a spelling, by the spelling's first column.
_EXTRAS = {
    "input_ids": {"labels": "labels", "attention_mask": "attention_mask"},
    "instruction": {"input": "input", "context": "context", "history": "history"},
}
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")


@dataclass(frozen=True)
class Ids:
    ids: np.ndarray
    labels: np.ndarray | None


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: Any = None
    exchange: bool = False
    """Whether the row is a prompt and a completion as strings, which need no chat template."""


def column_key(name: str) -> str:
    """A column's name without the case, spaces and quotes that differ between exports."""
    return name.strip(' \t\n\xa0\u200b\ufeff"').lower()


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
    """Which of `names` make a row, by meaning; empty if they make none."""
    return _columns_used(tuple(names), columns, every_kind)


@functools.lru_cache(64)
def _columns_used(names: tuple[str, ...], columns: Columns | None, every_kind: bool) -> Mapping[str, str]:
    exact = {name: name for name in names}
    known = {column_key(name): name for name in names} | exact
    used: dict[str, str] = {}
    for spelling in _SPELLINGS if columns is None else (columns.model_dump(exclude_none=True),):
        wanted = {meaning: name if name in exact else column_key(name) for meaning, name in spelling.items()}
        if not all(name in known for name in wanted.values()):
            continue
        extras = dict(_EXTRAS.get(next(iter(wanted.values())), {})) if columns is None else {}
        if "messages" in wanted or "prompt" in wanted:
            extras |= {"system": "system", "tools": "tools"}
        found = {meaning: known[name] for meaning, name in (extras | wanted).items() if name in known}
        if not every_kind:
            return found
        used |= {name: name for name in found.values()}
    return used


def parse_row(row: Any, columns: Columns | None) -> str | Ids | Conversation:
    """Read a row as text, ids or a conversation. The caller adds the file and line to an error."""
    if not isinstance(row, dict):
        raise InputError(f'a row must be an object such as {{"text": "..."}}, not {_show(row)}')
    present = [name for name, value in row.items() if value is not None]
    values = {meaning: row[name] for meaning, name in columns_used(present, columns).items()}
    if not values:
        if nulls := [name for name in columns_used(row, columns).values() if row[name] is None]:
            raise InputError(f"{nulls[0]} is null")
        raise InputError(f"the row has the keys {_show(list(row))}. {expected_columns(columns)}")
    if "text" in values:
        return _text(values["text"], "text")
    if "input_ids" in values:
        return _ids(values)
    system = _text(values.get("system", ""), "system")
    messages = [{"role": "system", "content": system}] if system else []
    tools = _listed(values["tools"], "tools") or None if values.get("tools") else None
    if "messages" in values:
        turns = _messages(values["messages"], "messages")
        if not any(turn["role"] == "assistant" for turn in turns):
            raise InputError("the conversation has no turn by the assistant, so nothing to learn")
        return Conversation(turns if turns[0]["role"] == "system" else messages + turns, tools)
    return _exchange(values, messages, tools)


def _exchange(values: dict[str, Any], messages: list[Message], tools: Any) -> Conversation:
    prompt, completion = values["prompt"], values["completion"]
    history = _listed(values.get("history") or [], "history")
    for pair in history:
        if not isinstance(pair, list) or len(pair) != 2:
            raise InputError(f"history must hold [question, answer] pairs, not {_show(pair)}")
        messages += _messages(
            [{"role": "user", "content": pair[0]}, {"role": "gpt", "content": pair[1]}], "history"
        )
    if isinstance(prompt, list):
        messages += [turn | {"weight": 0} for turn in _messages(prompt, "prompt")]
    else:
        parts = (_text(values.get(name, ""), name) for name in ("prompt", "input", "context"))
        messages.append({"role": "user", "content": "\n\n".join(filter(None, parts))})
    if isinstance(completion, list):
        messages += _messages(completion, "completion")
    else:
        messages.append({"role": "assistant", "content": _text(completion, "completion")})
    plain = not (history or tools or isinstance(prompt, list) or isinstance(completion, list))
    return Conversation(messages, tools, exchange=plain)


def _messages(value: Any, column: str) -> list[Message]:
    turns = _listed(value, column)
    if len(turns) > MAX_MESSAGES:
        raise InputError(f"a conversation may have at most {MAX_MESSAGES:,} messages")
    messages = []
    for number, turn in enumerate(turns, 1):
        # Parquet gives every message each key that any message has, as null.
        fields = {k.lower(): v for k, v in turn.items() if v is not None} if isinstance(turn, dict) else {}
        role, content = (
            fields.pop("role", fields.pop("from", None)),
            fields.pop("content", fields.pop("value", None)),
        )
        if not isinstance(role, str) or (content is None and not fields.get("tool_calls")):
            raise InputError(f"message {number} needs a role and content (or from and value): {_show(turn)}")
        role = _ROLES.get(column_key(role), column_key(role))
        if role not in _KNOWN_ROLES:
            raise InputError(f"message {number} has the role {_show(role)}; use {', '.join(_KNOWN_ROLES)}")
        if isinstance(content, list) and all(
            isinstance(p, dict) and p.get("type") == "text" for p in content
        ):
            content = "".join(_text(part.get("text"), f"message {number}") for part in content)
        content = "" if content is None else _text(content, f"message {number}")
        messages.append({"role": role, "content": content, **fields})
    return messages


def _ids(values: dict[str, Any]) -> Ids:
    columns = {
        name: _integers(value, name) for name, value in values.items() if value != "" or name == "input_ids"
    }
    ids = columns["input_ids"]
    for name, column in columns.items():
        if len(column) != len(ids):
            raise InputError(
                f"{name} has {len(column)} values and input_ids has {len(ids)}; they must line up"
            )
        if len(
            wrong := column[(column > MAX_ID) | ((column < 0) & ((column != IGNORE) | (name != "labels")))]
        ):
            raise InputError(
                f"{name} holds {wrong[0]}; ids run from 0 to {MAX_ID}, and a label may be {IGNORE}"
            )
    real = columns["attention_mask"] != 0 if "attention_mask" in columns else slice(None)
    return Ids(ids[real], columns["labels"][real] if "labels" in columns else None)


def _integers(value: Any, column: str) -> np.ndarray:
    values = _listed(value, column)
    if not set(map(type, values)) <= ({int, bool} if column == "attention_mask" else {int}):
        raise InputError(
            f"{column} must hold integers, not {_show(next(v for v in values if type(v) is not int))}"
        )
    try:
        return np.array(values, np.int64)
    except OverflowError:
        raise InputError(f"{column} holds an id above {MAX_ID}") from None


def _listed(value: Any, column: str) -> list[Any]:
    """The value as a list. A string, such as a CSV cell, is parsed as JSON."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, list):
        raise InputError(f"{column} must be a JSON list, not {_show(value)}")
    return parsed


class Written(float):
    """A JSON number that keeps its spelling: as text, 2.50 is not 2.5."""

    def __init__(self, text: str) -> None:
        self.text = text


def _text(value: Any, column: str) -> str:
    if isinstance(value, Written):
        return value.text
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    if not isinstance(value, str):
        raise InputError(f"{column} must be text, not {_show(value)}")
    return value


def _show(value: Any) -> str:
    return reprlib.repr(value)
