"""A source's tokens, prepared once and then memory-mapped."""

import bisect
import itertools
from pathlib import Path

import numpy as np

from meshwright.config.data import DataConfig, DataSource
from meshwright.config.paths import cache_root, is_url
from meshwright.config.task import RowKind
from meshwright.data.corpus.build import tokenize_files
from meshwright.data.corpus.cache import EntryInfo, digest, finished_entry, map_array, open_entry
from meshwright.data.corpus.encode import place
from meshwright.data.corpus.released import released_entry, warn_if_misread
from meshwright.data.corpus.token_files import index_token_files
from meshwright.data.corpus.usage import mark_in_use, record_source, stamp_files
from meshwright.data.progress import announce, progress_bar
from meshwright.data.read.find import find_files, format_of
from meshwright.data.read.names import refuse_rows_as_text
from meshwright.data.read.remote import fetch_data
from meshwright.data.remarks import Tally
from meshwright.data.tokenizers.base import Tokenizer
from meshwright.data.tokenizers.bytes import ByteTokenizer
from meshwright.errors import InputError, RunError

READER_VERSION = 2
"""A part of each entry's name. Raise it when the same file and settings give other tokens."""
_FIRST_COLUMNS = ("text", "messages", "prompt", "completion", "input_ids", "labels")
_ROW_SETTINGS = {"chat", "chat_template_kwargs", "learn_turns", "left_out"}


class Store:
    """The rows of one source. Part i has the tokens `token_starts[i]:token_starts[i + 1]`; labels likewise.

    A pair is two parts, and any other row is one.
    """

    def __init__(
        self,
        name: str,
        source: DataSource,
        files: list[Path],
        folder: Path,
        manifest: EntryInfo,
        kind: RowKind,
    ) -> None:
        mark_in_use(folder, self)
        record_source(folder, source, files)
        self.name, self.folder = name, folder
        self.digest: str = manifest["digest"]
        self.max_id: int = manifest["max_id"]
        self.empty_rows: int = manifest["empty_rows"]
        self.remarks = Tally(manifest.get("notes", {}), manifest.get("unused", []))
        self.token_starts = map_array(folder / "token_starts.bin")
        self.labels = map_array(folder / "labels.bin", "<i4")
        no_labels = np.broadcast_to(np.int64(0), self.token_starts.shape)
        self.label_starts = map_array(folder / "label_starts.bin") if len(self.labels) else no_labels
        self.parts = 2 if kind == "pairs" else 1
        self.rows = (len(self.token_starts) - 1) // self.parts
        self.values = np.empty(0) if kind == "documents" else map_array(folder / "values.bin", "<f4")
        """For each part, its row's margin or label."""
        self._source, self._files, self._shards = source, files, manifest["shards"]
        self._shard_starts = [0, *itertools.accumulate(shard["count"] for shard in self._shards)]
        self._stamps = {path: _stamp(path) for path in files if format_of(path, source) in ("npy", "bin")}
        # The cache's own file is mapped now, so that it can be deleted under the run.
        shard = self._shards[0]
        self._cached = (
            None if self._stamps else map_array(folder / shard["path"], shard["dtype"], 0, shard["count"])
        )

    def _read(self, index: int, start: int, stop: int) -> np.ndarray:
        """A user's token file is read and not mapped, since a truncated map would kill the process."""
        if self._cached is not None:
            return self._cached[start:stop]
        shard, path = self._shards[index], self._files[index]
        size, count = np.dtype(shard["dtype"]).itemsize, min(stop, shard["count"]) - start
        try:
            with path.open("rb", buffering=0) as file:
                ids = np.fromfile(file, shard["dtype"], count, offset=shard["offset"] + start * size)
            if len(ids) == count and _stamp(path) == self._stamps[path]:
                return ids
            cause = "has changed"
        except OSError as error:
            cause = f"cannot be read ({error.strerror})"
        raise RunError(f"The token file {path} {cause} during the run.")

    def tokens(self, start: int, stop: int) -> np.ndarray:
        parts = []
        while start < stop:
            index = bisect.bisect_right(self._shard_starts, start) - 1
            first = self._shard_starts[index]
            parts.append(self._read(index, start - first, stop - first))
            start += len(parts[-1])
        if len(parts) == 1:
            return parts[0]
        return np.concatenate([np.empty(0, np.int64), *parts], dtype=np.int64, casting="unsafe")

    def origin(self, row: int) -> str:
        """The file and line that a row came from, as an error message names them."""
        origins = map_array(self.folder / "origins.bin").reshape(-1, 2)
        if not len(origins):
            return f"{self.name}, document {row + 1}"
        file, line = origins[row * self.parts].tolist()
        return place(self._files[file], format_of(self._files[file], self._source), line)


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def open_store(
    source: DataSource, tokenizer: Tokenizer | None, config: DataConfig, kind: RowKind, progress: bool
) -> Store:
    name = source.dataset or Path(source.path or "").name or str(source.path)
    if source.path is not None and is_url(source.path):
        source = source.model_copy(
            update={"path": fetch_data(source.path, cache_root(config.cache_dir), progress)}
        )
    files = find_files(source)
    formats = {format_of(path, source) for path in files}
    in_place = bool(formats & {"npy", "bin"})
    if in_place and formats - {"npy", "bin"}:
        raise InputError(f"{source.path} holds both token files and other data; make them two sources.")
    if kind != "documents" and formats & {"npy", "bin", "text"}:
        raise InputError(
            f'{source.path} holds plain text or tokens, which are data for task.name = "language" or '
            '"distill". This task needs rows, in JSON, CSV, Parquet or Arrow.'
        )
    if source.token_dtype is not None and "bin" not in formats:
        raise InputError(f"token_dtype is for .bin files, and {source.path} has none.")
    if source.document_end is not None and not in_place:
        raise InputError(f"document_end is for .npy and .bin files, and {source.path} has none.")
    document_end = source.document_end
    if document_end is None and tokenizer is not None and not isinstance(tokenizer, ByteTokenizer):
        document_end = tokenizer.eos_id
    reading = source.model_dump(include={"format", "columns", "token_dtype"})
    if source.columns:  # A key that an earlier release lacked must not change the names of its entries.
        reading["columns"] = dict.fromkeys(_FIRST_COLUMNS) | source.columns.model_dump(exclude_none=True)
    if kind != "documents":
        reading["kind"] = kind
    stamps, entries = stamp_files(files), cache_root(config.cache_dir) / "tokens"
    released = entries / digest(stamps, reading, [tokenizer and tokenizer.fingerprint, config.chat])
    settings = [READER_VERSION, tokenizer and tokenizer.fingerprint, config.model_dump(include=_ROW_SETTINGS)]
    folder = entries / digest(stamps, reading, [document_end] if in_place else settings)

    def build() -> EntryInfo:
        record_source(folder, source, files)
        for path in files:
            if source.format is None and format_of(path, source) == "text":
                refuse_rows_as_text(path, source.columns)
        with progress_bar(f"Preparing {name}", sum(stamp[1] for stamp in stamps), progress) as report:
            if in_place:
                manifest = index_token_files(folder, files, source, document_end, report)
            else:
                manifest = tokenize_files(folder, files, source, tokenizer, config, kind, report)
        if stamp_files(files) != stamps:
            raise InputError(f"{name} changed while it was being prepared; start again when it is complete.")
        return manifest

    def waiting() -> None:
        announce(f"Another process is preparing {name}.", progress)

    is_new = not (in_place or finished_entry(folder))
    if is_new and (manifest := released_entry(released, files, source, tokenizer, config)):
        folder = released
    else:
        manifest = open_entry(folder, build, waiting)
        warn_if_misread(released, name, manifest)
    store = Store(name, source, files, folder, manifest, kind)
    if not store.rows:
        cause = " ".join(store.remarks.note_lines()) or "It is empty, or all its rows are."
        raise InputError(f"{source.path or source.dataset} holds no data. {cause}")
    return store
