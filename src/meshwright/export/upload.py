"""Writing an export to a store, which cannot rename. The config goes last, so no reader loads half of it."""

import json
import tempfile
from pathlib import Path
from typing import Any

from meshwright.errors import InputError
from meshwright.export.folder import RECEIPT, Contents
from meshwright.runtime.session import Runtime
from meshwright.runtime.urls import Url
from meshwright.weights.files import write_tensors
from meshwright.weights.index import write_json


def check_url_destination(folder: Url, run: str) -> None:
    """Only an empty prefix, or an export of the same run with nothing added, is ever replaced."""
    if present := folder.files().keys():
        receipt = json.loads((folder / RECEIPT).read_bytes()) if RECEIPT in present else {}
        if receipt.get("run") != run or not present <= {RECEIPT, *receipt.get("files", ())}:
            raise InputError(f"{folder} holds files that are no export of this run; choose a new place.")


def upload_folder(folder: Url, contents: Contents, receipt: dict[str, Any], runtime: Runtime) -> None:
    """A collective call. Each rank writes one file of weights at a time to its own disk, and uploads it."""
    names, writers = list(contents.weights), runtime.world_size if contents.any_rank else 1
    with tempfile.TemporaryDirectory(prefix="meshwright-") as scratch:
        local, others = Path(scratch), []
        with runtime.raise_on_all_ranks():
            if runtime.is_main_process:
                check_url_destination(folder, receipt["run"])
                contents.write_others(local)
                for name, values in contents.documents.items():
                    write_json(local / name, values)
                others = [path.relative_to(local).as_posix() for path in local.rglob("*") if path.is_file()]
                others.sort(key=("config.json", "adapter_config.json").__contains__)
                for name in sorted(folder.files(), key=lambda name: (name == RECEIPT, "config" not in name)):
                    (folder / name).remove()
                listed = {"format_version": 1, **receipt, "files": sorted(names + others)}
                try:
                    (folder / RECEIPT).write_bytes(json.dumps(listed).encode())
                except FileNotFoundError as error:
                    raise InputError(f"Cannot export to {folder}: {error}.") from None
        for done in range(0, len(names), writers):
            with runtime.raise_on_all_ranks():
                for name in names[done : done + writers][runtime.rank : runtime.rank + 1]:
                    write_tensors(local / name, contents.weights[name])
                    (folder / name).upload(local / name)
                    (local / name).unlink()
        with runtime.raise_on_all_ranks():
            for name in others:
                (folder / name).upload(local / name)
