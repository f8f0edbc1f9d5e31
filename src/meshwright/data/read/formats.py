"""JSON, CSV, Parquet and Arrow files as streams of rows, each with the line where it starts."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from meshwright.config.data import Columns, Format
from meshwright.data.read.rows import Written, column_key, columns_used, expected_columns
from meshwright.data.read.text import decompress, text_blocks
from meshwright.errors import InputError

Rows = Iterator[tuple[int, Any]]

MAX_ROW_CHARACTERS = 1 << 26
MAX_TITLE_LINES = 100
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")  # Joined files keep their marks; \x1a ends a DOS file.


def read_rows(file: io.BufferedReader, format: Format, columns: Columns | None) -> Rows:
    if format in ("json", "jsonl"):
        return _json_rows(file, columns)
    if format in ("csv", "tsv"):
        return _csv_rows(file, columns, "\t,;|" if format == "tsv" else ",;\t|")
    return _arrow_rows(file, columns, parquet=format == "parquet")


def _too_long(file: io.BufferedReader, line: int) -> InputError:
    return InputError(f"{file.name}, line {line}: a row may have at most {MAX_ROW_CHARACTERS:,} characters.")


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
                raise _too_long(file, line) from None
            more = "".join(itertools.islice(blocks, 1 + ((len(text) - at) >> 20)))
            text, at, finished = text[at:] + more, 0, not more
            continue
        except RecursionError:
            raise InputError(f"{file.name}, line {line}: the row is nested too deeply.") from None
        except ValueError as error:
            raise InputError(f"{file.name}, line {line}: {error}.") from None
        if stop - at > MAX_ROW_CHARACTERS:
            raise _too_long(file, line)
        yield line, value
        line, at = line + text.count("\n", at, stop), stop


def _lines(file: io.BufferedReader) -> Iterator[str]:
    count = 0
    for block in text_blocks(file, finish_line=MAX_ROW_CHARACTERS + 1):
        lines = io.StringIO(block.removesuffix("\x1a")).readlines()
        count += len(lines)
        if lines and len(lines[-1]) > MAX_ROW_CHARACTERS:
            raise _too_long(file, count)
        yield from lines


def _csv_rows(file: io.BufferedReader, columns: Columns | None, delimiters: str) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _lines(file)
    above, header, delimiter = _find_header(file, lines, columns, delimiters)
    padded = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
    names = [column_key(name) for name in header]
    for name in columns_used(names, columns).values():
        if names.count(name) > 1:
            raise InputError(f"{file.name}, line {above}: two columns are called {name!r}.")
    width = max(index for index, name in enumerate(names) if name) + 1
    line = above + 1
    try:
        for cells in reader:
            repeats_header = len(cells) > 1 and all(map(lambda a, b: column_key(a[:200]) == b, cells, names))
            if any(cell.strip() for cell in cells) and not repeats_header:
                if len(cells) < width or any(cell.strip() for cell in cells[len(names) :]):
                    raise csv.Error(f"{len(cells)} fields where the header has {len(names)}")
                yield line, dict(zip(names, cells, strict=False))
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file.name}, line {line}: {error}. A field that holds {delimiter!r}, a line break or a quote "
            "must be in quotes, with each quote inside it doubled."
        ) from None


def _find_header(
    file: io.BufferedReader, lines: Iterator[str], columns: Columns | None, delimiters: str
) -> tuple[int, list[str], str]:
    """The first line that names usable columns: its number, its fields and its delimiter."""
    first = ""
    for number, line in enumerate(itertools.islice(lines, MAX_TITLE_LINES + 1), 1):
        first = first or line.strip()
        for delimiter in delimiters:
            header = next(csv.reader([line[:100_000]], delimiter=delimiter), [])
            if columns_used(header, columns):
                return number, header, delimiter
    if not first:
        raise InputError(f"{file.name} is empty.")
    raise InputError(
        f"{file.name} has no usable header; it begins {first[:100]!r}. {expected_columns(columns)}."
    )


def _arrow_rows(file: io.BufferedReader, columns: Columns | None, parquet: bool) -> Rows:
    import pyarrow.parquet

    try:
        stream = decompress(file)
        if parquet:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            names = table.schema_arrow.names
        elif stream.peek(6).startswith(b"ARROW1"):
            table = pyarrow.ipc.open_file(stream)
            names, batches = table.schema.names, map(table.get_batch, range(table.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stream)
            names = batches.schema.names
        used = columns_used(names, columns, every_kind=True)
        if not used:
            raise InputError(f"{file.name} has the columns {names[:20]}. {expected_columns(columns)}.")
        wanted = list(dict.fromkeys(used.values()))
        if parquet:
            batches = table.iter_batches(256, columns=wanted, use_threads=False)
        parts = (batch.select(wanted).slice(at, 256) for batch in batches for at in range(0, len(batch), 256))
        yield from enumerate((row for part in parts for row in part.to_pylist()), 1)
    except InputError:
        raise
    except Exception as error:  # The errors of pyarrow and the decompressors have no common base.
        raise InputError(f"{file.name} is not valid {'Parquet' if parquet else 'Arrow'}: {error}") from None
