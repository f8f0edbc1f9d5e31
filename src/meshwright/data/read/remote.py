"""Data at a URL. It is copied into the cache once for each node, and then read like any local file."""

import json
import os
import re
from pathlib import Path

import filelock

from meshwright.data.progress import announce
from meshwright.errors import InputError
from meshwright.runtime.urls import Url, locate


def fetch_data(url: str, cache: Path, progress: bool) -> str:
    """Bring the copy of a file, a prefix or a glob up to date, and return its local path or glob."""
    from fsspec.utils import glob_translate, tokenize

    whole = locate(url)
    assert isinstance(whole, Url)
    is_glob = re.search(r"[*?\[]", whole.text)
    root = Url(whole.text[: is_glob.start()]).parent if is_glob else whole.parent
    wanted, folder = whole.text.removeprefix(f"{root}/"), cache / "remote" / tokenize(url)
    if is_glob:
        found = {name: info for name, info in root.files().items() if re.match(glob_translate(wanted), name)}
    elif whole.exists() and (info := whole.info())["type"] == "file":
        found = {wanted: info}
    else:
        found = {f"{wanted}/{name}": info for name, info in whole.files().items()}
    if not found:
        raise InputError(f"No data file matches {url}.")
    try:
        (folder / "files").mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / "lock"):
            _update(root, {name: _version(info) for name, info in found.items()}, folder, progress)
    except OSError as error:
        raise InputError(f"Cannot copy {url} to {folder}: {error}. data.cache_dir sets the place.") from None
    return str(folder / "files" / wanted)


def _version(info: dict) -> str:
    return str([info.get(key) for key in ("size", "ETag", "etag", "md5Hash", "generation", "mtime")])


def _update(root: Url, versions: dict[str, str], folder: Path, progress: bool) -> None:
    record, files = folder / "versions.jsonl", folder / "files"
    lines = record.read_text().split("\n") if record.exists() else []
    have = dict(json.loads(line) for line in lines if line.endswith('"]'))
    for name in have.keys() - versions.keys():
        (files / name).unlink(missing_ok=True)
    for name, version in versions.items():
        if not Path(os.path.normpath(files / name)).is_relative_to(os.path.normpath(files)):
            raise InputError(f"{root} has an object whose name leads out of it: {name!r}.")
        if have.get(name) != version or not (files / name).exists():
            announce(f"Downloading {root / name}", progress)
            (root / name).download(folder / "partial")
            (files / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "partial").replace(files / name)
            with record.open("a") as file:
                file.write("\n" + json.dumps([name, version]))
