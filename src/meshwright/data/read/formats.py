"""JSON, CSV, Parquet and Arrow files as streams of rows, each with the line where it starts."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from meshwright.config.data import Columns, Format
from meshwright.data.read.columns import columns_used, expected_columns
from meshwright.data.read.csv_rows import csv_rows
from meshwright.data.read.text import MAX_ROW_CHARACTERS, decompress, row_too_long, text_blocks
from meshwright.data.read.values import Written
from meshwright.errors import InputError

Rows = Iterator[tuple[int, Any]]

# A Parquet file does not say how large a row is once it is decoded, so only a few are decoded at a time.
ARROW_BATCH_ROWS = 32
ARROW_PART_BYTES = 1 << 20
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")  # Joined files keep their marks; \x1a ends a DOS file.


def read_rows(file: io.BufferedReader, format: Format, columns: Columns | None) -> Rows:
    if format in ("json", "jsonl"):
        return _json_rows(file, columns)
    if format in ("csv", "tsv"):
        return csv_rows(file, columns, is_tsv=format == "tsv")
    return _arrow_rows(file, columns, parquet=format == "parquet")


def _json_rows(file: io.BufferedReader, columns: Columns | None) -> Rows:
    values = _json_values(file)
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and (rows := _wrapped_rows(first[0][1], columns)):
        yield from ((first[0][0], row) for row in rows)
    else:
        yield from itertools.chain(first, values)


def _wrapped_rows(value: Any, columns: Columns | None) -> list[Any]:
    """The rows in an object such as {"version": 1, "data": [...]}. A conversation's turns are not rows."""
    lists = [item for item in value.values() if isinstance(item, list)] if isinstance(value, dict) else []
    if len(lists) != 1 or not lists[0] or not isinstance(row := lists[0][0], dict) or "role" in row:
        return []
    return lists[0] if not columns_used(value, columns) and columns_used(row, columns) else []


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise ValueError(f"the key {next(a for a, b in itertools.pairwise(keys) if a == b)!r} is given twice")
    return values


def _json_values(file: io.BufferedReader) -> Rows:
    """The values that follow each other or fill one array, however they are spread over lines.

    Python's parser reads each value, because streaming parsers refuse the NaN that Python and pandas write.
    """
    decode = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=Written).raw_decode
    blocks = text_blocks(file)
    text, at, line, in_array, finished = "", 0, 1, False, False
    while True:
        start = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        if finished and at == len(text):
            if in_array:
                raise InputError(f"{file.name}, line {line}: the file ends before its array does.")
            return
        try:
            value, stop = decode(text, at)
        except json.JSONDecodeError as error:
            cut_short = error.msg.startswith("Unterminated string") or error.pos > len(text) - 16
            if finished or not cut_short:
                where = f"line {line + text.count(chr(10), at, error.pos)}, near {text[error.pos :][:20]!r}"
                raise InputError(
                    f"{file.name}, line {line}: not valid JSON: {error.msg} ({where})."
                ) from None
            if len(text) - at > MAX_ROW_CHARACTERS:
                raise row_too_long(f"{file.name}, line {line}") from None
            more = "".join(itertools.islice(blocks, 1 + ((len(text) - at) >> 20)))
            text, at, finished = text[at:] + more, 0, not more
            continue
        except RecursionError:
            raise InputError(f"{file.name}, line {line}: the row is nested too deeply.") from None
        except ValueError as error:
            raise InputError(f"{file.name}, line {line}: {error}.") from None
        if stop - at > MAX_ROW_CHARACTERS:
            raise row_too_long(f"{file.name}, line {line}")
        yield line, value
        line, at = line + text.count("\n", at, stop), stop


def _arrow_rows(file: io.BufferedReader, columns: Columns | None, parquet: bool) -> Rows:
    import pyarrow.parquet

    from meshwright.data.read.arrow_values import row_converter

    try:
        stream = decompress(file)
        if parquet:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            schema = table.schema_arrow
        elif stream.peek(6).startswith(b"ARROW1"):
            table = pyarrow.ipc.open_file(stream)
            schema, batches = table.schema, map(table.get_batch, range(table.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stream)
            schema = batches.schema
        names = schema.names
        used = columns_used(names, columns, every_kind=True)
        if not used:
            raise InputError(f"{file.name} has the columns {names[:20]}. {expected_columns(columns)}.")
        wanted = list(dict.fromkeys(used.values()))
        if parquet:
            batches = table.iter_batches(ARROW_BATCH_ROWS, columns=wanted, use_threads=False)
        to_rows, line = row_converter(schema, wanted), 1
        for part in (part for batch in batches for part in _small_parts(batch.select(wanted))):
            if len(part) == 1 and part.nbytes > MAX_ROW_CHARACTERS:
                raise row_too_long(f"{file.name}, row {line}")
            yield from enumerate(to_rows(part), line)
            line += len(part)
    except InputError:
        raise
    except Exception as error:  # The errors of pyarrow and the decompressors have no common base.
        raise InputError(f"{file.name} is not valid {'Parquet' if parquet else 'Arrow'}: {error}") from None


def _small_parts(batch: Any) -> Iterator[Any]:
    """The batch in slices that are small or hold one row, since rows take more memory as Python's objects."""
    if len(batch) <= 1 or batch.nbytes <= min(ARROW_PART_BYTES, MAX_ROW_CHARACTERS):
        yield batch
    else:
        yield from _small_parts(batch.slice(0, len(batch) // 2))
        yield from _small_parts(batch.slice(len(batch) // 2))
