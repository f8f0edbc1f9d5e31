"""A checkpoint's `manifest.json`, and the checks of the files against it. No torch."""

import json
import math
import socket
import time
import zlib
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from meshwright.checkpoint.folders import MANIFEST, NotPlain, storage_of
from meshwright.checkpoint.schema import first_problem
from meshwright.errors import InputError, check_version
from meshwright.runtime.urls import Location

FORMAT_VERSION = 1
MAX_MANIFEST_BYTES = 1 << 30
_Extents = tuple[Annotated[int, Field(ge=0, lt=2**62)], ...]


class Damaged(InputError):
    """A checkpoint's files are not what was written."""

    def __init__(self, folder: Location, reason: str, file: str | None = None) -> None:
        super().__init__(folder, reason, file)
        self.folder, self.reason, self.file = folder, reason, file

    def __str__(self) -> str:
        return f"The checkpoint {self.folder} is damaged: {self.reason}."


class Pruned(InputError):
    """A live job removed a checkpoint while it was being read."""


def missing(folder: Location, name: str) -> InputError:
    if storage_of(folder).is_gone(folder):
        return Pruned(
            f"{folder} was removed while it was read, as a live run prunes its checkpoints; try again."
        )
    return Damaged(folder, f"{name} is missing", name)


def unreadable(folder: Location, name: str, error: OSError) -> InputError:
    """That this process cannot read a file says nothing of what the file holds."""
    if isinstance(error, FileNotFoundError):
        return missing(folder, name)
    if isinstance(error, NotPlain | NotADirectoryError):
        return Damaged(folder, f"{name} is a link or is otherwise not a plain file", name)
    return InputError(f"{folder / name} cannot be read on {socket.gethostname()}: {error.strerror or error}.")


@dataclass(frozen=True)
class File:
    size: int
    crc32: int


@dataclass(frozen=True)
class Stored:
    """One tensor: its whole shape, and the file, start and size of each of its boxes."""

    shape: _Extents
    dtype: str
    boxes: list[tuple[str, _Extents, _Extents]]

    @property
    def is_covered(self) -> bool:
        return sum(math.prod(size) for _, _, size in self.boxes) == math.prod(self.shape)


@dataclass(frozen=True)
class RunRecord:
    """What a resume needs to know about the run, and what `meshwright checkpoints` shows."""

    identity: dict[str, Any] = field(default_factory=dict)
    """The settings that decide the result."""
    kept: dict[str, list[str]] = field(default_factory=dict)
    """The steps so far that are kept for good, each with its reasons."""
    best_loss: float | None = None
    eval_loss: float | None = None
    layout: str = ""
    time: Annotated[float, Field(ge=0, lt=1e11)] = field(default_factory=time.time)
    held_out: dict[str, Any] | None = None
    """What tells the held-out sets that gave these losses from others. The first release lacks it."""


@dataclass(frozen=True)
class Manifest:
    files: dict[Annotated[str, Field(pattern=r"^rank-[0-9]+(-[0-9a-f]+)?\.safetensors$")], File]
    tensors: dict[str, Stored]
    state: dict[str, Any]
    """JSON values, whose types `schema.py` gives."""
    run: RunRecord


_MANIFEST = TypeAdapter(Manifest)


def encode_manifest(manifest: Manifest) -> bytes:
    body = {"format_version": FORMAT_VERSION, **json.loads(json.dumps(manifest, default=_fields))}
    encoded = _compact({**body, "crc32": zlib.crc32(_compact(body))})
    if len(encoded) > MAX_MANIFEST_BYTES:
        raise ValueError(f"its manifest would be larger than {MAX_MANIFEST_BYTES:,} bytes")
    return encoded


def read_manifest(folder: Location) -> Manifest:
    try:
        if storage_of(folder).size(folder / MANIFEST) > MAX_MANIFEST_BYTES:
            raise Damaged(folder, f"{MANIFEST} is larger than {MAX_MANIFEST_BYTES:,} bytes")
        body = json.loads((folder / MANIFEST).read_bytes())
        if not isinstance(body, dict):
            raise Damaged(folder, f"{MANIFEST} is not a JSON object")
        crc32, version = body.pop("crc32", None), body.get("format_version")
        intact = crc32 == zlib.crc32(_compact(body))
        # Another version may have another checksum, so only a flipped version number counts as damage.
        is_flipped = crc32 == zlib.crc32(_compact(body | {"format_version": FORMAT_VERSION}))
        if intact or not (is_flipped or version is None):
            check_version(f"The checkpoint {folder}", version, FORMAT_VERSION)
    except InputError:
        raise
    except OSError as error:
        raise unreadable(folder, MANIFEST, error) from None
    except (ValueError, RecursionError):
        raise Damaged(folder, f"{MANIFEST} is not valid JSON") from None
    if not intact:
        raise Damaged(folder, f"{MANIFEST} fails its checksum")
    try:
        return _MANIFEST.validate_python(body)
    except ValidationError as error:
        raise Damaged(folder, f"{MANIFEST}: {first_problem(error)}") from None


def check_sizes(folder: Location, files: dict[str, File]) -> None:
    """Raise `Damaged` for a file that is missing or of another size."""
    for name, expected in files.items():
        try:
            if (size := storage_of(folder).size(folder / name)) != expected.size:
                raise Damaged(folder, f"{name} has {size:,} bytes instead of {expected.size:,}", name)
        except OSError as error:
            raise unreadable(folder, name, error) from None


def checked_copy(folder: Location, name: str, expected: File, resources: ExitStack) -> Path:
    """The file on this machine, after checking its checksum. A download lasts as long as the `resources`."""
    try:
        if measure(local := storage_of(folder).local_copy(folder / name, resources)) != expected:
            raise Damaged(folder, f"{name} fails its checksum", name)
    except OSError as error:
        raise unreadable(folder, name, error) from None
    return local


def measure(path: Path) -> File:
    size = crc32 = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            size, crc32 = size + len(block), zlib.crc32(block, crc32)
    return File(size, crc32)


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _fields(value: Any) -> dict[str, Any]:
    if not isinstance(value, Manifest | RunRecord | Stored | File):
        raise TypeError(f"its state holds a {type(value).__name__}, which is not a JSON value")
    return vars(value)
