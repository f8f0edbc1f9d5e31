"""Cache entries of release 0.1.0, which read some rows differently.

Such an entry has a name without the reader's version. It is used only after a pass over its files, without
tokenizing, has shown that every row is of a kind that is read as it was then.
"""

import contextlib
import logging
from pathlib import Path

from meshwright.config.data import DataConfig, DataSource
from meshwright.data.corpus.cache import EntryInfo, finished_entry, read_json, write_json
from meshwright.data.corpus.encode import read_pieces
from meshwright.data.progress import printable
from meshwright.data.read.find import format_of
from meshwright.data.read.names import refuse_rows_as_text
from meshwright.data.remarks import Tally
from meshwright.data.tokenizers.base import Tokenizer

logger = logging.getLogger(__name__)

_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_ROW_FORMATS = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
_ROW_FORMATS |= {".arrow": "arrow", ".csv": "csv", ".tsv": "tsv"}


def released_entry(
    folder: Path, files: list[Path], source: DataSource, tokenizer: Tokenizer | None, config: DataConfig
) -> EntryInfo | None:
    """The manifest of the entry in `folder`, if there is one and it holds what would be built today."""
    manifest = finished_entry(folder)
    # Which tokens are learned, and which rows are empty, follows other rules now.
    if manifest is None or manifest["sizes"]["labels.bin"] or manifest["empty_rows"]:
        return None
    if (verdict := read_json(folder / "checked.json")) is None:
        tally = Tally()
        same = all(_reads_the_same(path, source, tokenizer, config, tally) for path in files)
        verdict = {"same": same, "unused": tally.unused}
        with contextlib.suppress(OSError):  # A cache that is read-only is checked each time.
            write_json(folder / "checked.json", verdict)
    return manifest | {"unused": verdict["unused"]} if verdict["same"] else None


def warn_if_misread(folder: Path, name: str, manifest: EntryInfo) -> None:
    """Say so if the entry in `folder` holds other tokens or labels than today's `manifest`."""
    if (released := finished_entry(folder)) and released["digest"] != manifest["digest"]:
        logger.warning(
            "Release 0.1.0 read some rows of %s differently, as its cache entry shows. A run that began with "
            "that reading continues only with checkpoint.allow_changes=true.",
            printable(name),
        )


def _reads_the_same(
    path: Path, source: DataSource, tokenizer: Tokenizer | None, config: DataConfig, tally: Tally
) -> bool:
    suffix = (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()
    format = source.format or _ROW_FORMATS.get(suffix, "text")
    if format != format_of(path, source) or format in ("csv", "tsv"):  # So do headers and quotes.
        return False
    if source.format is None and format == "text":
        refuse_rows_as_text(path, source.columns)
    with path.open("rb") as file:
        for piece in read_pieces(file, source, tokenizer, config, "documents"):
            if piece.spans is not None or piece.labels is not None or piece.is_ended:
                return False
            if piece.remarks:
                tally.add(piece.remarks)
    return not tally.notes
