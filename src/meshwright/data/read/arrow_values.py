"""Arrow's typed values as the JSON values that they were made from."""

import datetime
import json
from collections.abc import Callable
from typing import Any

import pyarrow

from meshwright.data.read.values import Padded, Written, column_key, parsed

Convert = Callable[[Any], Any]


def row_converter(
    schema: pyarrow.Schema, wanted: list[str]
) -> Callable[[pyarrow.RecordBatch], list[dict[str, Any]]]:
    """The function from a batch to its rows. Columns that are not read hold `...`, and count as unused."""
    unread = dict.fromkeys(schema.names, ...)
    converters = {name: _converter(schema.field(name).type, is_text=True) for name in wanted}

    def to_rows(batch: pyarrow.RecordBatch) -> list[dict[str, Any]]:
        rows = [unread | row for row in batch.to_pylist()]
        for name, convert in converters.items():
            if convert:
                for row in rows:
                    row[name] = convert(row[name])
        return rows

    return to_rows


def _converter(kind: Any, is_text: bool = False) -> Convert | None:
    """The function that restores a value of this type, or None if it needs none."""
    convert: Convert
    if getattr(kind, "extension_name", None) == "arrow.json":
        convert = _text_or_json if is_text else parsed
    elif pyarrow.types.is_struct(kind):
        fields = {f.name: _converter(f.type, column_key(f.name) in ("content", "value")) for f in kind}
        if not any(column_key(name) in ("role", "from") for name in fields):  # It is no message.
            fields = {field.name: _converter(field.type) for field in kind}

        def convert(value: Any) -> Any:
            return Padded({key: each(value[key]) if each else value[key] for key, each in fields.items()})

    elif pyarrow.types.is_map(kind):
        item = _converter(kind.item_type)

        def convert(value: Any) -> Any:
            return {str(key): item(each) if item else each for key, each in value}

    elif pyarrow.types.is_nested(kind) and hasattr(kind, "value_type"):
        if (element := _converter(kind.value_type)) is None:
            return None

        def convert(value: Any) -> Any:
            return [element(each) for each in value]

    elif pyarrow.types.is_timestamp(kind) or pyarrow.types.is_date(kind):
        convert = _date
    else:
        return None
    return lambda value: None if value is None else convert(value)


def _text_or_json(cell: str) -> Any:
    """Where a column mixes text and lists, `datasets` stores text that is valid JSON without quoting it."""
    try:
        value = json.loads(cell, parse_float=Written)
    except (ValueError, RecursionError):
        return cell
    is_listed = isinstance(value, list) and all(
        isinstance(item, dict) and {"type", "role", "from"} & item.keys() for item in value
    )
    return value if is_listed or value is None or isinstance(value, str) else cell


def _date(value: datetime.date) -> Any:
    """Arrow's JSON reader takes "2024-05-01" for a time. Another time's spelling is lost, so it stays one."""
    if not isinstance(value, datetime.datetime):
        return value.isoformat()
    return value.date().isoformat() if value.time() == datetime.time() and not value.tzinfo else value
