"""Reading one value of a row as text, a list or a table, whichever way its file holds it."""

import json
import math
import reprlib
from typing import Any

from meshwright.errors import InputError


class Written(float):
    """A JSON number that keeps its spelling: as text, 2.50 is not 2.5."""

    def __init__(self, text: str) -> None:
        self.text = text


class Padded(dict[str, Any]):
    """An object from a typed table, where it has every key that the same object has in any row."""


def column_key(name: str) -> str:
    """A column's name without the case, spaces and quotes that differ between exports."""
    return name.strip(' \t\n\xa0\u200b\ufeff"').lower()


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Written):
        return value.text
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    raise InputError(f"{what} must be text, not {show(value)}")


def parsed(value: Any) -> Any:
    """The value that a string holds as JSON, as a CSV cell does. Any other value is returned as it is."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def as_list(value: Any, what: str) -> list[Any]:
    """A list, where null is an empty one. A table of columns, as `datasets` may store it, gives its rows."""
    items = parsed(value)
    if is_empty(items):
        return []
    columns = items.values() if isinstance(items, dict) else ()
    if all(isinstance(column, list) for column in columns) and len(set(map(len, columns))) == 1:
        return [Padded(zip(items, row, strict=True)) for row in zip(*columns, strict=True)]
    if not isinstance(items, list):
        raise InputError(f"{what} must be a JSON list, not {show(value)}")
    return items


def as_object(value: Any, what: str) -> dict[str, Any]:
    found = parsed(value)
    if not isinstance(found, dict):
        raise InputError(f"{what} must be a JSON object, not {show(value)}")
    return found


def without_padding(value: Any, padded: bool = False) -> Any:
    """Undo what a typed table does to nested values: null for a missing key, and 3.0 for a 3 beside 2.5.

    With `padded`, every object is taken to come from such a table.
    """
    if isinstance(value, dict):
        typed = padded or isinstance(value, Padded)
        kept = {key: without_padding(v, padded) for key, v in value.items() if v is not None or not typed}
        return {key: _whole_numbers(item) for key, item in kept.items()} if typed else kept
    if isinstance(value, list):
        return [without_padding(item, padded) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(f"{show(value)} is not a JSON value; save it as text")


def _whole_numbers(value: Any) -> Any:
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def show(value: Any) -> str:
    return reprlib.repr(dict(value) if isinstance(value, Padded) else value)
