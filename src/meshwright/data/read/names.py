"""A file's format, from its name or, where the name has no ending, from its first bytes."""

import json
import re
from pathlib import Path

from meshwright.config.data import Columns, Format
from meshwright.data.read.columns import columns_used
from meshwright.data.read.text import decompress
from meshwright.errors import InputError

ENDINGS: dict[str, Format] = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".jsonlines": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".npy": "npy",
    ".bin": "bin",
}
_COMPRESSION = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)
# The number of a shard, after the ending: .00, -00001-of-00004, .part3, or the .aa of `split`.
_SHARD_NUMBER = re.compile(r"[._-](part[_-]?)?\d+(-of-\d+)?$|\.a[a-z]$")
_SPLIT_PART = re.compile(r"\.json\w*\.[a-z]{2}$")
_MAGIC: dict[bytes, Format] = {b"PAR1\x15": "parquet", b"ARROW1\0\0": "arrow"}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_JSON_KEY = re.compile(r'"([^"\\]{1,100})"\s*:')
_HEADER = re.compile(r"[\w\"]*([,;\t|][\w\"]+)+(?=[\r\n])")


def without_compression(path: Path) -> Path:
    return path.parent / _COMPRESSION.sub("", path.name)


def declared_format(path: Path) -> Format | None:
    """The format that the file's name gives, or its content if the name has no ending, as `part-00000`."""
    name = without_compression(path).name.lower()
    ending = Path(name).suffix
    if found := ENDINGS.get(ending) or ENDINGS.get(Path(_SHARD_NUMBER.sub("", name)).suffix):
        return found
    # Other endings are trusted, so that a tree of source code is not opened file by file at each start.
    if ending[1:].isalpha() and not _SPLIT_PART.search(name):
        return None
    head = _first_bytes(path, 256)
    for magic, format in _MAGIC.items():
        if head.startswith(magic):
            return format
    return "jsonl" if _JSON_START.match(_decoded(head)) else None


def refuse_rows_as_text(path: Path, columns: Columns | None) -> None:
    """Refuse a file that would be learned as one document, although it seems to hold rows."""
    head = _decoded(_first_bytes(path, 1 << 16))
    if _JSON_START.match(head):
        format, names = "jsonl", _JSON_KEY.findall(head.lstrip().partition("\n")[0])
    elif header := _HEADER.match(head):
        format, names = "tsv" if "\t" in header[0] else "csv", re.split(r"[,;\t|]", header[0])
    else:
        return
    if columns_used(names, columns):
        raise InputError(
            f"{path} seems to hold rows, but by its name it is one document of text. Give the source "
            f'format = "{format}" to read its rows, or format = "text" to learn it as it is.'
        )


def _first_bytes(path: Path, count: int) -> bytes:
    try:
        with path.open("rb") as file:
            return decompress(file).read(count)
    except Exception as error:  # The errors of the decompressors have no common base.
        raise InputError(f"Cannot read {path}: {error}") from None


def _decoded(head: bytes) -> str:
    return head.decode(json.detect_encoding(head), "replace")
