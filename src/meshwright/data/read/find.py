"""Finding a source's files, and reading one as text however it was compressed or encoded."""

import codecs
import glob
import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshwright.config.data import DataSource, Format
from meshwright.config.paths import expanded
from meshwright.config.text import detect_encoding
from meshwright.errors import InputError

BLOCK_BYTES = 1 << 20
_FORMATS: dict[str, Format] = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".npy": "npy",
    ".bin": "bin",
}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_NOT_DATA = ("readme.md", "readme.txt", "license.md", "license.txt", "dataset_info.json", "state.json")
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Office file",
    b"\xd0\xcf\x11\xe0": "an Office file",
    b"%PDF-": "a PDF",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer",
}


def find_files(source: DataSource) -> list[Path]:
    """The source's files, in the order of their paths."""
    if source.path is None:
        return _dataset_files(source)
    try:
        return _local_files(expanded(source.path).absolute(), any_name=source.format is not None)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot look for data at {source.path[:200]}: {error.args[-1]}") from None


def _local_files(path: Path, any_name: bool) -> list[Path]:
    if path.is_dir():
        files = _folder_files(path, any_name)
    elif path.exists():
        if not path.is_file():
            raise InputError(f"{path} is not a regular file; data must be readable more than once.")
        files = [path]
    else:
        # The folders that exist are taken as they are written, even with brackets in their names.
        root = next(parent for parent in path.parents if parent.is_dir())
        names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
        files = [root / name for name in names if (root / name).is_file()]
    if not files:
        raise InputError(f"No data file matches {path}.")
    return sorted(files)


def _folder_files(folder: Path, any_name: bool) -> list[Path]:
    if (folder / "dataset_dict.json").exists():
        raise InputError(
            f"{folder} holds several splits; name the folder of one, such as {folder / 'train'}."
        )
    names = glob.glob("**/*", root_dir=folder, recursive=True)  # noqa: PTH207 (it skips hidden files)
    files = [folder / name for name in names if Path(name).name.lower() not in _NOT_DATA]
    files = [file for file in files if (any_name or _suffix(file) in _FORMATS) and file.is_file()]
    if not files:
        raise InputError(
            f"{folder} holds no file that ends in {', '.join(_FORMATS)}. "
            f"A glob such as {folder / '**' / '*.py'} reads other files as text."
        )
    return files


def _dataset_files(source: DataSource) -> list[Path]:
    try:
        import datasets
    except ImportError:
        raise InputError(f"dataset={source.dataset!r} needs: pip install 'meshwright[datasets]'") from None
    split = source.split or "train"
    if not split.replace("_", "").replace(".", "").isalnum():
        raise InputError(f"split={split!r} must be the name of one whole split.")
    try:
        dataset = datasets.load_dataset(source.dataset, source.subset, split=split, revision=source.revision)
    except Exception as error:  # The library has no common base for its errors.
        raise InputError(f"Cannot load the dataset {source.dataset!r}: {error}") from None
    return [Path(file["filename"]) for file in dataset.cache_files]


def format_of(path: Path, source: DataSource) -> Format:
    return source.format or _FORMATS.get(_suffix(path), "text")


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def decompress(file: io.BufferedReader) -> Any:
    """A stream of the file's content. Compression is known by the first bytes, not by the name."""
    magic = file.peek(4)[:4]
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if magic in (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"):
        import pyarrow

        return pyarrow.CompressedInputStream(file, "zstd")
    return file


def text_blocks(file: io.BufferedReader) -> Iterator[str]:
    """The file's text in blocks, without a byte-order mark and with every line ending as LF."""
    stream = decompress(file)
    data = stream.read(BLOCK_BYTES)
    for magic, kind in _FOREIGN.items():
        if data.startswith(magic):
            raise InputError(f"{file.name} is {kind}; give text, JSONL, CSV or Parquet, plain, gzip or zstd.")
    encoding = detect_encoding(data)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    while True:
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise InputError(
                f"{file.name}, line {line}: not valid {error.encoding}; save it as UTF-8."
            ) from None
        if (zero := text.find("\0")) >= 0:
            line += text.count("\n", 0, zero)
            raise InputError(
                f"{file.name}, line {line}: a zero byte; this is not a text file, or it is damaged."
            )
        if text:
            yield text
        if not data:
            return
        line += text.count("\n")
        data = stream.read(BLOCK_BYTES)
