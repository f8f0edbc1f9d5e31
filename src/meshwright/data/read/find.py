"""Finding a source's files. The user is told of each file that is left out."""

import glob
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from meshwright.config.data import DataSource, Format
from meshwright.config.paths import expanded
from meshwright.data.progress import printable
from meshwright.data.read.names import ENDINGS, declared_format, without_compression
from meshwright.errors import InputError, list_names

logger = logging.getLogger(__name__)

# The files that describe a dataset, and the marks that Spark and Hadoop leave beside their shards.
_NOT_DATA = (
    *("readme", "readme.md", "readme.txt", "license", "license.md", "license.txt"),
    *("dataset_info.json", "state.json", "_success", "_metadata", "_common_metadata"),
)


def find_files(source: DataSource) -> list[Path]:
    """The source's files, in the order of their paths."""
    if source.path is None:
        return _dataset_files(source)
    try:
        return _local_files(expanded(source.path).absolute(), any_name=source.format is not None)
    except (OSError, RuntimeError) as error:
        place = getattr(error, "filename", None) or source.path
        raise InputError(f"Cannot look for data at {str(place)[:200]}: {error.args[-1]}") from None


def _local_files(path: Path, any_name: bool) -> list[Path]:
    if path.is_dir():
        files = _folder_files(path, any_name)
    elif os.path.lexists(path):
        if not _is_file(path):
            raise InputError(f"{path} is not a regular file; data must be readable more than once.")
        files = [path]
    else:
        files = _matching_files(path)
    files = _without_repeats(files, path)
    copies = Counter(map(without_compression, files))
    twins = [file for file in files if copies[without_compression(file)] > 1]
    _warn(path, "has files that differ only in compression, and all are learned", twins)
    return sorted(files)


def _is_file(path: Path) -> bool:
    if path.is_symlink() and not path.exists():
        raise InputError(
            f"{path} is a link to {path.readlink()}, which is missing; fetch it or remove the link."
        )
    return path.is_file()


def _matching_files(pattern: Path) -> list[Path]:
    # The folders that exist are taken as they are written, even with brackets in their names.
    root = next(parent for parent in pattern.parents if parent.is_dir())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    is_file = {root / name: _is_file(root / name) for name in names}
    if not any(is_file.values()):
        raise InputError(f"No data file matches {pattern}.")
    if "**" not in pattern.parts:
        _warn(pattern, "also matches folders, which are skipped", [p for p in is_file if not is_file[p]])
    return [path for path in is_file if is_file[path]]


def _folder_files(folder: Path, any_name: bool) -> list[Path]:
    if (folder / "dataset_dict.json").exists():
        raise InputError(
            f"{folder} holds several splits; name the folder of one, such as {folder / 'train'}."
        )
    found = [path for path in _walk(folder, above=()) if path.name.lower() not in _NOT_DATA]
    files = [path for path in found if _is_file(path) and (any_name or declared_format(path))]
    if not files:
        raise InputError(
            f"{folder} holds no file that ends in {', '.join(ENDINGS)}. "
            f"A glob such as {folder / '**' / '*.py'} reads other files as text."
        )
    _warn(folder, "holds files of no known format, which are skipped", set(found) - set(files))
    return files


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """The files below a folder that are not hidden. A link is followed, unless it leads back up."""
    real = folder.resolve()
    if any(earlier.is_relative_to(real) for earlier in above):
        return
    for path in folder.iterdir():
        if not path.name.startswith("."):
            yield from _walk(path, (*above, real)) if path.is_dir() else [path]


def _without_repeats(files: list[Path], origin: Path) -> list[Path]:
    """Keep one name of each file. A link such as `latest` gives way to the file's own name."""
    names = defaultdict(list)
    for file in files:
        names[file.resolve()].append(file)
    repeats = []
    for same in names.values():
        if len(same) > 1:
            same.sort(key=lambda name: (sum(part.is_symlink() for part in (name, *name.parents)), name))
            repeats += same[1:]
    _warn(origin, "has links to files that it holds already, which are skipped", repeats)
    return [same[0] for same in names.values()]


def _warn(origin: Path, problem: str, paths: Collection[Path]) -> None:
    if paths:
        names = [os.path.relpath(path, origin if origin.is_dir() else origin.parent) for path in paths]
        logger.warning("%s", printable(f"{origin} {problem}: {list_names(names, 5)}."))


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
    return source.format or declared_format(path) or "text"
