"""The kinds of row, and the columns that datasets use for each."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from meshwright.config.data import Columns
from meshwright.config.task import RowKind
from meshwright.data.read import marks
from meshwright.data.read.messages import MEDIA
from meshwright.data.read.values import column_key, is_empty, show
from meshwright.errors import InputError

_ANSWERS = (
    {"messages": "messages"},
    {"messages": "conversations"},
    {"messages": "conversation"},
    {"prompt": "prompt", "completion": "completion"},
    {"prompt": "prompt", "completion": "response"},
    {"prompt": "instruction", "completion": "output"},
    {"prompt": "instruction", "completion": "response"},
)
_QUESTIONS = (
    {"prompt": "question", "completion": "answer"},
    {"prompt": "question", "completion": "response"},
    {"prompt": "query", "completion": "response"},
)
_PAIR, _PAIR_OF_IDS = {"chosen": "chosen", "rejected": "rejected"}, ("chosen_ids", "rejected_ids")
_PROMPTS = (
    "prompt",
    "instruction",
    "question",
    "query",
    "input",
    "conversations",
    "conversation",
    "messages",
)
# The columns that make a row, by what each means. The first entry that a row has wins.
_SPELLINGS: tuple[dict[str, str], ...] = (
    {"input_ids": "input_ids"},
    *_ANSWERS,
    {"text": "text"},
    *_QUESTIONS,
    {name: name for name in ("prompt_ids", *_PAIR_OF_IDS)},
    {name: name for name in _PAIR_OF_IDS},
    *({"prompt": name} | _PAIR for name in _PROMPTS),
    _PAIR,
    *(
        answer | {"label": name}
        for answer in (
            {"prompt_ids": "prompt_ids", "completion_ids": "completion_ids"},
            *_ANSWERS,
            *_QUESTIONS,
        )
        for name in marks.RATINGS
    ),
)
PASSAGES = ("input", "context", "contexts", "passage", "passages", "paragraph", "article", "document")
_FOR_TEMPLATE = ("system", "system_prompt", "tools", "functions", "chat_template_kwargs")
# The optional columns of a row, by its first one. Those of a prompt are not used if `data.columns` names it.
_EXTRAS = {
    "input_ids": ("labels", "attention_mask", *marks.TOKEN_MASKS),
    "messages": _FOR_TEMPLATE,
    "prompt": _FOR_TEMPLATE,
    "chosen": _FOR_TEMPLATE,
}
_PROMPT_EXTRAS = (*PASSAGES, "history")
MARKS = {*marks.LEARN_IF_TRUE, *marks.RATINGS, *marks.TOKEN_MASKS, *marks.RANGES, "labels"}

_NEEDS: dict[RowKind, str] = {
    "documents": "text, messages, prompt and completion, or input_ids",
    "pairs": "chosen and rejected, or chosen_ids and rejected_ids",
    "labelled": "a label, with prompt and completion, messages, or prompt_ids and completion_ids",
}
_EXAMPLES: dict[RowKind, str] = {
    "documents": '{text = "body"}',
    "pairs": '{prompt = "task", chosen = "best", rejected = "worst"}',
    "labelled": '{prompt = "task", completion = "answer", label = "liked"}',
}
_FITS: dict[RowKind, str] = {
    "pairs": 'a pair of answers, which is data for task.name = "dpo" or "reward"',
    "labelled": 'an answer with a label, which is data for task.name = "kto"',
    "documents": 'one text or conversation, which is data for task.name = "language" or "distill"',
}


@dataclass(frozen=True)
class Reading:
    """One way to read a row that has certain columns."""

    kind: RowKind
    required: tuple[str, ...]
    used: dict[str, str]
    """The required and the optional columns, by meaning."""
    others: tuple[str, ...]


def expected_columns(columns: Columns | None, kind: RowKind | None = None) -> str:
    if columns is not None:
        return columns.expected()
    needs = _NEEDS[kind] if kind else f"{_NEEDS['documents']} (a pair needs chosen and rejected)"
    example = _EXAMPLES[kind or "documents"]
    return f"A row needs {needs}; name other columns with, for example, data.columns = {example}"


def columns_used(
    names: Iterable[str], columns: Columns | None, every_kind: bool = False
) -> Mapping[str, str]:
    """Which of `names` make a row, by meaning; empty if they make none.

    With `every_kind`, all that a parser may look at in any row, each under its own name.
    """
    names = tuple(names)
    readings = _readings(names, columns)
    if not (every_kind and readings):
        return readings[0].used if readings else {}
    wanted = {name for reading in readings for name in reading.used.values()}
    return {name: name for name in names if name in wanted or is_checked(column_key(name), columns)}


def is_checked(key: str, columns: Columns | None) -> bool:
    return key in MARKS or (columns is None and bool(MEDIA.fullmatch(key)))


@functools.lru_cache(64)
def _readings(names: tuple[str, ...], columns: Columns | None, only: RowKind | None = None) -> list[Reading]:
    exact = {name: name for name in names}
    known = {column_key(name): name for name in names} | exact
    readings = []
    for spelling in _SPELLINGS if columns is None else _named_spellings(columns):
        wanted = {meaning: name if name in exact else column_key(name) for meaning, name in spelling.items()}
        is_pair = "chosen" in spelling or "chosen_ids" in spelling
        kind: RowKind = "pairs" if is_pair else "labelled" if "label" in spelling else "documents"
        if only not in (None, kind) or not all(name in known for name in wanted.values()):
            continue
        used = {meaning: known[name] for meaning, name in wanted.items()}
        required, first = tuple(used.values()), next(iter(used))
        extras = _EXTRAS.get(first, ()) + (_PROMPT_EXTRAS if first == "prompt" and columns is None else ())
        extras += ("margin",) if is_pair else ()
        used = {name: known[name] for name in extras if name in known and known[name] not in required} | used
        others = tuple(name for name in names if name not in used.values())
        readings.append(Reading(kind, required, used, others))
    return readings


def _named_spellings(columns: Columns) -> list[dict[str, str]]:
    """A job that names the columns of an answer may leave its label under a usual name."""
    named, *others = columns.spellings()
    may_have_label = named.keys() & {"messages", "completion"} and "label" not in named
    return [named, *others, *(named | {"label": name} for name in marks.RATINGS if may_have_label)]


def choose_reading(row: Any, columns: Columns | None, kind: RowKind) -> Reading:
    """The first reading whose columns hold something. A table gives a row the columns of the other kinds."""
    if not isinstance(row, dict):
        raise InputError(f'a row must be an object such as {{"text": "..."}}, not {show(row)}')
    readings = _readings(tuple(row), columns, kind)
    if not readings:
        found = {reading.kind for reading in _readings(tuple(row), columns)}
        for other in filter(found.__contains__, _FITS):
            raise InputError(f"the row holds {_FITS[other]}. For this task, a row needs {_NEEDS[kind]}")
        raise InputError(f"the row has the keys {show(list(row))}. {expected_columns(columns, kind)}")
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


def split_row(row: dict[str, Any], reading: Reading) -> tuple[dict[str, Any], dict[str, Any]]:
    """The row's values by meaning, and its other columns by name. Empty optional ones are left out."""
    values = {
        meaning: row[name]
        for meaning, name in reading.used.items()
        if name in reading.required or not is_empty(row[name])
    }
    return values, {name: row[name] for name in reading.others if not is_empty(row[name])}
