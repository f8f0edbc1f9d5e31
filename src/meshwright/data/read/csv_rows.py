"""CSV and TSV files as rows: finding the header, and whether quotes enclose fields."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from meshwright.config.data import Columns
from meshwright.data.read.columns import columns_used, expected_columns
from meshwright.data.read.text import MAX_ROW_CHARACTERS, row_too_long, text_blocks
from meshwright.data.read.values import column_key
from meshwright.errors import InputError

MAX_TITLE_LINES = 100
# One line of a quoted field has a single quote only at its ends.
_MAY_BE_QUOTED = re.compile(r'"?[^"]*(?:""[^"]*)*"?')


class _Lines:
    """A file's lines. Reading stops when a row grows too long, over however many lines."""

    def __init__(self, file: io.BufferedReader) -> None:
        self.file = file
        self.row_start = 1
        """The line on which the current row starts. The reader of the lines keeps it up to date."""

    def __iter__(self) -> Iterator[str]:
        row, size = 0, 0
        for block in text_blocks(self.file, finish_line=MAX_ROW_CHARACTERS + 1):
            for line in io.StringIO(block.removesuffix("\x1a")):  # \x1a ends a DOS file.
                size, row = (size if row == self.row_start else 0) + len(line), self.row_start
                if size > MAX_ROW_CHARACTERS:
                    raise row_too_long(f"{self.file.name}, line {row}")
                yield line


def csv_rows(
    file: io.BufferedReader, columns: Columns | None, is_tsv: bool
) -> Iterator[tuple[int, dict[str, str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    source = _Lines(file)
    lines = iter(source)
    above, header, delimiter = _find_header(file.name, lines, columns, "\t,;|" if is_tsv else ",;\t|")
    names = [column_key(name) for name in header]
    for name in columns_used(names, columns, every_kind=True).values():
        if names.count(name) > 1:
            raise InputError(f"{file.name}, line {above}: two columns are called {name!r}.")
    width = max(index for index, name in enumerate(names) if name) + 1
    padded = _is_padded(header)
    unquoted = is_tsv and delimiter == "\t" and not padded and _quotes_are_text(file.name, above, width)
    quoting: Any = csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=padded, strict=True)
    source.row_start = above + 1
    try:
        for cells in reader:
            repeats_header = len(cells) > 1 and all(map(lambda a, b: column_key(a[:200]) == b, cells, names))
            if _count_filled(cells) and not repeats_header:
                if len(cells) < width or _count_filled(cells[len(names) :]):
                    raise csv.Error(f"{len(cells)} fields where the header has {len(names)}")
                yield source.row_start, dict(zip(names, cells, strict=False))
            source.row_start = above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file.name}, line {source.row_start}: {error}. A field that holds {delimiter!r}, a line break "
            "or a quote must be in quotes, with each quote inside it doubled."
        ) from None


def _count_filled(cells: Iterable[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))


def _is_padded(cells: list[str]) -> bool:
    """Whether a space follows each delimiter."""
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _find_header(
    name: str, lines: Iterator[str], columns: Columns | None, delimiters: str
) -> tuple[int, list[str], str]:
    """The first line that names usable columns: its number, its fields and its delimiter."""
    above: list[str] = []
    for line in itertools.islice(lines, MAX_TITLE_LINES + 1):
        line = line[:100_000]
        for delimiter in delimiters:
            header = _split(line, delimiter)
            if columns_used(header, columns):
                _refuse_data_row(name, above, header, delimiter, columns)
                return len(above) + 1, header, delimiter
        above.append(line)
    first = next(filter(None, map(str.strip, above)), None)
    if first is None:
        raise InputError(f"{name} is empty.")
    raise InputError(f"{name} has no usable header; it begins {first[:100]!r}. {expected_columns(columns)}.")


def _refuse_data_row(
    name: str, above: list[str], header: list[str], delimiter: str, columns: Columns | None
) -> None:
    """A row may hold a value such as "text". Refuse the supposed header if it seems to be such a row."""
    if _count_filled(header) == len(columns_used(header, columns)) > 1:
        return  # Every field is the name of a column that is used.
    for number, line in enumerate(above, 1):
        cells = _split(line, delimiter)
        if _is_earlier_header(cells, above[number:], header):
            raise InputError(
                f"{name} has the columns {', '.join(map(repr, cells[:20]))}. {expected_columns(columns)}. "
                f"If line {len(above) + 1} is the header, remove the lines above it."
            )
    if header[0].strip().isdecimal() and columns is None:
        raise InputError(
            f"{name}, line {len(above) + 1}: {header[:20]} seems to be a row and not a header. Add a header, "
            "or if this is one, name its columns in data.columns."
        )


def _is_earlier_header(cells: list[str], between: list[str], header: list[str]) -> bool:
    """Whether a line above the supposed header, with these `cells`, is a header and not a title."""
    if len(cells) == len(header) == 1:  # A title has several words, or a blank line below it.
        return cells[0].strip().isidentifier() and all(map(str.strip, between[-1:]))
    if _count_filled(cells) < 2 or (_is_padded(cells) and not _is_padded(header)):
        return False  # A title has one cell, or is a sentence with commas.
    inside_quotes = "".join(between).count('"') % 2 == 1
    return inside_quotes or (len(cells) >= len(header) and _count_filled(cells) >= _count_filled(header) - 1)


def _quotes_are_text(name: str, header_line: int, width: int) -> bool:
    """Whether a TSV file was written with no quoting, one row to a line, as many programs write it."""
    bare = doubled = 0  # Fields with a quote that quoting would have doubled, and fields where it has.
    opening = None
    with Path(name).open("rb") as file:
        source = _Lines(file)
        for number, line in enumerate(source, 1):
            source.row_start = number + 1
            if number < header_line or not line.strip():
                continue
            cells = line.rstrip("\n").split("\t")
            if len(cells) < width or (number == header_line and '"' in line):
                return False
            for cell in cells if '"' in line else ():
                if not _MAY_BE_QUOTED.fullmatch(cell):
                    bare += 1
                elif '""' in cell:
                    doubled += 1
                elif cell.startswith('"') and cell.count('"') == 1:
                    opening = opening or number
    if bare > doubled:
        return True
    # In a single column, every line of a quoted field looks like a row, so doubled quotes must decide.
    if opening and (width > 1 or not doubled):
        raise InputError(
            f"{name}, line {opening}: a field opens with a quote that its line does not close. If the field "
            'goes on below, give the source format = "csv". If the quote is text, save the file with quoting.'
        )
    return False
