"""A file of prompts for `[samples]`."""

import itertools
from collections.abc import Iterator
from typing import Any

from meshwright.config.data import Columns
from meshwright.config.paths import expanded
from meshwright.config.samples import MAX_PROMPTS
from meshwright.data.read.formats import read_rows
from meshwright.data.read.names import declared_format
from meshwright.data.read.text import text_blocks
from meshwright.data.read.values import as_text, column_key, show
from meshwright.errors import InputError

_COLUMNS = ("prompt", "question", "instruction", "text")
_MAX_CHARACTERS = 1 << 24


class _PromptColumns(Columns):
    def spellings(self) -> list[dict[str, str]]:
        return [{"text": name} for name in _COLUMNS]

    def expected(self) -> str:
        return f"samples.file needs one of the columns {', '.join(_COLUMNS)}"


def read_prompts(name: str) -> list[str]:
    try:
        prompts = list(itertools.islice(_prompts(name), MAX_PROMPTS + 1))
    except OSError as error:
        raise InputError(f"Cannot read samples.file={name!r}: {error.strerror}.") from None
    if not 0 < len(prompts) <= MAX_PROMPTS:
        raise InputError(f"samples.file={name!r} must hold from 1 to {MAX_PROMPTS:,} prompts.")
    return prompts


def _prompts(name: str) -> Iterator[str]:
    path = expanded(name)
    format = declared_format(path) or "text"
    with path.open("rb") as file:
        if format != "text":
            columns = None if format in ("json", "jsonl") else _PromptColumns(text="prompt")
            yield from (_of_row(row, f"{name}, row {line}") for line, row in read_rows(file, format, columns))
            return
        text = ""
        for block in text_blocks(file):
            if len(text := text + block) > _MAX_CHARACTERS:
                raise InputError(f"samples.file={name!r} has more than {_MAX_CHARACTERS:,} characters.")
        yield from filter(str.strip, text.split("\n"))


def _of_row(row: Any, place: str) -> str:
    if isinstance(row, dict):
        values = {column_key(key): value for key, value in row.items()}
        row = next((values[key] for key in _COLUMNS if key in values), row)
    if isinstance(row, dict | list):
        raise InputError(f"{place}: a prompt is text, alone or under {', '.join(_COLUMNS)}; not {show(row)}.")
    return as_text(row, f"{place}: the prompt")
