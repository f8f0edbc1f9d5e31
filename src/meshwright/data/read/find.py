"""Finding a source's files, and the format of each."""

import glob
from pathlib import Path

from meshwright.config.data import DataSource, Format
from meshwright.config.paths import expanded
from meshwright.errors import InputError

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
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_NOT_DATA = ("readme.md", "readme.txt", "license.md", "license.txt", "dataset_info.json", "state.json")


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
