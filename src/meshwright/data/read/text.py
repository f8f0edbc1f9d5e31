"""Reading a file as text, however it was compressed or encoded."""

import io
import json
from collections.abc import Iterator
from typing import Any

from xopen import xopen

from meshwright.errors import InputError

BLOCK_CHARACTERS = 1 << 20
MAX_ROW_CHARACTERS = 1 << 26
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Office file",
    b"\xd0\xcf\x11\xe0": "an Office file",
    b"%PDF-": "a PDF",
    b"version https://git-lfs": "a Git LFS pointer",
}


def row_too_long(place: str) -> InputError:
    return InputError(f"{place}: a row may have at most {MAX_ROW_CHARACTERS:,} characters.")


def decompress(file: io.BufferedReader) -> Any:
    """The file's content as a binary stream, which may be closed without closing the file."""
    # Given no name, xopen goes by the first bytes: a download may be called .gz and not be compressed.
    unnamed = open(file.fileno(), "rb", closefd=False)  # noqa: SIM115
    by_pzstd = unnamed.peek(4).startswith(b"\x50\x2a\x4d\x18")  # xopen does not know this first frame.
    return xopen(unnamed, "rb", threads=0, format="zst" if by_pzstd else None)


def text_blocks(file: io.BufferedReader, finish_line: int = 0) -> Iterator[str]:
    """The file's text with LF line endings. A block grows by up to `finish_line` to end with a whole line."""
    line = 1
    try:
        stream = decompress(file)
        head = stream.peek(32)
        for magic, kind in _NOT_TEXT.items():
            if head.startswith(magic):
                raise ValueError(f"it is {kind}; give text, JSONL, CSV or Parquet.")
        # An invalid byte becomes a surrogate, which `encode` then finds with its exact place.
        text = io.TextIOWrapper(stream, json.detect_encoding(head), "surrogateescape")
        while block := text.read(BLOCK_CHARACTERS) + text.readline(finish_line):
            if b"\0" in block.encode():
                line += block.count("\n", 0, block.index("\0"))
                raise ValueError(f"line {line}: a zero byte; this is not a text file, or it is damaged.")
            yield block
            line += block.count("\n")
    except UnicodeEncodeError as error:
        line += error.object.count("\n", 0, error.start)
        raise InputError(f"{file.name}, line {line}: not valid {text.encoding}; save it as UTF-8.") from None
    except Exception as error:  # The errors of the decompressors have no common base.
        raise InputError(f"Cannot read {file.name}: {error}") from None
