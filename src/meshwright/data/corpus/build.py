"""Tokenizing a source into a cache entry. An interrupted build continues from its last sync."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import partial
from io import BufferedReader
from pathlib import Path

import numpy as np

from meshwright.config.data import DataConfig, DataSource
from meshwright.config.task import RowKind
from meshwright.data.corpus.cache import ArrayWriter, EntryInfo, content_digest, read_json, write_json
from meshwright.data.corpus.encode import Piece, encode, read_pieces
from meshwright.data.remarks import Tally
from meshwright.data.tokenizers.base import Tokenizer
from meshwright.errors import InputError

BATCH_CHARACTERS = 1 << 21
BATCH_PIECES = 1 << 13
SYNC_EVERY_SEC = 5.0
_CONTENT = ("tokens", "labels", "token_starts", "label_starts")


@dataclass
class _Journal(Tally):
    """The progress of a build: how much is written, and the file and piece to read next."""

    dtype: str = "<u2"
    file: int = 0
    pieces: int = 0
    tokens: int = 0
    labels: int = 0
    empty_rows: int = 0
    max_id: int = 0
    sizes: dict[str, int] = field(default_factory=dict)


def tokenize_files(
    folder: Path,
    files: list[Path],
    source: DataSource,
    tokenizer: Tokenizer | None,
    config: DataConfig,
    kind: RowKind,
    report: Callable[[int], None],
) -> EntryInfo:
    journal, arrays = _resume(folder), _CONTENT if kind == "documents" else (*_CONTENT, "values")
    read = partial(read_pieces, source=source, tokenizer=tokenizer, config=config, kind=kind)

    def write_all() -> bool:
        with closing(ArrayWriter(folder, (*arrays, "origins"), journal.sizes)) as writer:
            if not journal.sizes:
                writer.append("token_starts", [0])
                writer.append("label_starts", [0])
            synced = time.monotonic()
            for batch in _batches(files, read, journal, report):
                _write(writer, batch, tokenizer, journal)
                if journal.max_id > np.iinfo(journal.dtype).max:
                    return False
                if time.monotonic() - synced >= SYNC_EVERY_SEC:
                    journal.sizes, synced = writer.sync(), time.monotonic()
                    write_json(folder / "journal.json", asdict(journal))
            writer.sync()
        return True

    # Ids take two bytes until one needs more, which the first batch nearly always shows.
    while not write_all():
        (folder / "journal.json").unlink(missing_ok=True)
        journal = _Journal(dtype="<u4")
    content = content_digest(folder / f"{name}.bin" for name in arrays)
    (folder / "journal.json").unlink(missing_ok=True)
    shard = {"path": "tokens.bin", "dtype": journal.dtype, "offset": 0, "count": journal.tokens}
    counts = {"empty_rows": journal.empty_rows, "notes": journal.notes, "unused": journal.unused}
    return {"shards": [shard], "max_id": journal.max_id, "digest": content, **counts}


def _resume(folder: Path) -> _Journal:
    journal = _Journal(**(read_json(folder / "journal.json") or {}))
    sizes = {path.stem: path.stat().st_size for path in folder.glob("*.bin")}
    return journal if all(sizes.get(name, -1) >= size for name, size in journal.sizes.items()) else _Journal()


def _batches(
    files: list[Path],
    read: Callable[[BufferedReader], Iterator[Piece]],
    journal: _Journal,
    report: Callable[[int], None],
) -> Iterator[list[tuple[int, Piece]]]:
    """Yield batches of unwritten pieces, each with its file's index, and advance the journal."""
    batch: list[tuple[int, Piece]] = []
    size, done = 0, sum(path.stat().st_size for path in files[: journal.file])
    for index in range(journal.file, len(files)):
        try:
            file = files[index].open("rb")
        except OSError as error:
            raise InputError(f"Cannot read {files[index]}: {error.strerror}.") from None
        with file:
            for piece in itertools.islice(read(file), journal.pieces, None):
                batch.append((index, piece))
                size += len(piece)
                journal.pieces += 1
                if size >= BATCH_CHARACTERS or len(batch) >= BATCH_PIECES:
                    yield batch
                    batch, size = [], 0
                    report(done + (0 if file.closed else file.tell()))
        journal.file, journal.pieces = index + 1, 0
        done += files[index].stat().st_size
    yield batch


def _write(
    writer: ArrayWriter, batch: list[tuple[int, Piece]], tokenizer: Tokenizer | None, journal: _Journal
) -> None:
    encoded = encode([piece for _, piece in batch], tokenizer)
    rows = []
    for (file, piece), (ids, labels) in zip(batch, encoded, strict=True):
        if piece.remarks:
            journal.add(piece.remarks)
        journal.tokens += len(ids)
        journal.labels += 0 if labels is None else len(labels)
        if piece.opens and piece.closes and not len(ids) and piece.value is None:
            journal.empty_rows += 1
        elif piece.closes:
            rows.append((journal.tokens, journal.labels, file, piece.line))
    table = np.array(rows, np.int64).reshape(-1, 4)
    writer.append("token_starts", table[:, 0])
    writer.append("label_starts", table[:, 1])
    writer.append("origins", table[:, 2:].ravel())
    if ratings := [piece.value for _, piece in batch if piece.closes and piece.value is not None]:
        writer.append("values", ratings, "<f4")
    all_ids = [ids for ids, _ in encoded]
    all_labels = [labels for _, labels in encoded if labels is not None]
    for name, dtype, arrays in (("tokens", journal.dtype, all_ids), ("labels", "<i4", all_labels)):
        if arrays:
            values = np.concatenate(arrays)
            journal.max_id = max(journal.max_id, int(values.max(initial=0)))
            writer.append(name, values, dtype)
