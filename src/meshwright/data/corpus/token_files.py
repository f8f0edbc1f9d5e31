"""Files of token ids, which are read in place. One pass finds their documents and their largest id."""

import hashlib
import math
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np

from meshwright.config.data import DataSource
from meshwright.data.corpus.cache import ArrayWriter, EntryInfo, content_digest, digest
from meshwright.data.read.find import format_of
from meshwright.data.read.rows import MAX_ID
from meshwright.errors import InputError

BLOCK_TOKENS = 1 << 22
_OTHER_MAGIC = (b"PK\x03\x04", b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\x93NUMPY")
_LLM_C_MAGIC = {(20240520).to_bytes(4, "little"): "uint16", (20240801).to_bytes(4, "little"): "uint32"}


def index_token_files(
    folder: Path,
    files: list[Path],
    source: DataSource,
    document_end: int | None,
    report: Callable[[int], None],
) -> EntryInfo:
    content = hashlib.sha256()
    shards, total, max_id, done = [], 0, 0, 0
    with closing(ArrayWriter(folder, ("labels", "token_starts", "label_starts", "origins"), {})) as writer:
        writer.append("token_starts", [0])
        for path in files:
            is_npy = format_of(path, source) == "npy"
            dtype, offset, shape = _npy_layout(path) if is_npy else _raw_layout(path, source)
            count = math.prod(shape)
            for at in range(0, count, BLOCK_TOKENS):
                size = min(BLOCK_TOKENS, count - at)
                ids = np.fromfile(path, dtype, size, offset=offset + at * dtype.itemsize)
                if ids.min() < 0 or ids.max() > MAX_ID:
                    i = np.flatnonzero((ids < 0) | (ids > MAX_ID))[0]
                    raise InputError(f"{path}, token {at + i + 1}: {ids[i]} is not an id (0 to {MAX_ID}).")
                max_id = max(max_id, int(ids.max()))
                content.update(ids.astype("<u4").data)
                width = shape[-1]
                ends = np.arange(at // width + 1, (at + len(ids)) // width + 1) * width
                if document_end is not None and len(shape) == 1:
                    ends = np.union1d(ends, at + 1 + np.flatnonzero(ids == document_end))
                writer.append("token_starts", total + ends)
                report(done + at * dtype.itemsize)
            shards.append({"path": str(path), "dtype": dtype.str, "offset": offset, "count": count})
            total, done = total + count, done + path.stat().st_size
        writer.sync()
    identity = digest(content.hexdigest(), content_digest([folder / "token_starts.bin"]))
    return {"shards": shards, "max_id": max_id, "empty_rows": 0, "digest": identity}


def _npy_layout(path: Path) -> tuple[np.dtype, int, tuple[int, ...]]:
    try:
        array = np.lib.format.open_memmap(path, "r")  # Refuses arrays of objects, so nothing is unpickled.
    except (ValueError, OSError, EOFError) as error:
        raise InputError(f"{path} is not an uncompressed .npy file of integers: {error}") from None
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous:
        raise InputError(
            f"{path} holds {array.dtype} of shape {array.shape}; "
            "a token file holds integers in one or two dimensions, in C order."
        )
    return array.dtype, array.offset, array.shape


def _raw_layout(path: Path, source: DataSource) -> tuple[np.dtype, int, tuple[int, ...]]:
    try:
        with path.open("rb") as file:
            head = file.read(4096)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if head.startswith(_OTHER_MAGIC):
        raise InputError(f"{path} is an archive or an .npy file; a .bin file holds nothing but ids.")
    declared = _LLM_C_MAGIC.get(head[:4]) if len(head) >= 1024 else None
    dtype = np.dtype(source.token_dtype or declared or "uint16").newbyteorder("<")
    offset = 1024 if declared else 0
    count, rest = divmod(path.stat().st_size - offset, dtype.itemsize)
    if rest:
        raise InputError(f"{path} is not a whole number of {dtype.name} ids; set the source's token_dtype.")
    if not (source.token_dtype or declared) and count >= 16:
        halves = np.frombuffer(head, "<u2")
        if halves[1::2].max() < 8 <= halves[::2].max():  # The upper halves of wider ids.
            raise InputError(f"{path} seems to hold ids wider than uint16; set the source's token_dtype.")
    return dtype, offset, (count,)
