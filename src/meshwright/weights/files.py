"""Safetensors files as lazy tensors, in both directions."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from meshwright.errors import InputError
from meshwright.runtime.shards import Box
from meshwright.weights.index import SINGLE
from meshwright.weights.lazy import LazyTensor
from meshwright.weights.mappers import Tensors

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U8": torch.uint8, "BOOL": torch.bool},
}


def open_tensors(paths: Sequence[Path]) -> dict[str, LazyTensor]:
    """Reads the headers only."""
    tensors: dict[str, LazyTensor] = {}
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                parts = {name: file.get_slice(name) for name in file.offset_keys()}
                found = [(name, tuple(part.get_shape()), part.get_dtype()) for name, part in parts.items()]
        except (SafetensorError, OSError) as error:
            raise InputError(
                f"{path} is not a whole safetensors file ({error}); a cut download or a Git LFS pointer?"
            ) from None
        for name, shape, dtype in found:
            if name in tensors:
                raise InputError(f"{name} is in {path} and in another file of the model.")
            if dtype not in _DTYPES:
                raise InputError(f"{name} in {path} is quantized ({dtype}); use the unquantized model.")
            tensors[name] = LazyTensor(shape, _DTYPES[dtype], partial(_read, path, name))
    return tensors


def _read(path: Path, name: str, box: Box) -> torch.Tensor:
    # Opened for each read, so that the pages mapped for one tensor are released before the next.
    with safe_open(path, "pt") as file:
        return file.get_slice(name)[box.slices] if box.size else file.get_tensor(name)


def size_of(tensor: LazyTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def plan_files(tensors: Tensors, max_bytes: int) -> dict[str, Tensors]:
    """The tensors of each file. One that is larger than `max_bytes` gets a file of its own."""
    groups: list[dict[str, LazyTensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if not groups or size_of(tensor) > room:
            groups.append({})
            room = max_bytes
        groups[-1][name] = tensor
        room -= size_of(tensor)
    if len(groups) == 1:
        return {SINGLE: groups[0]}
    return {f"model-{n:05}-of-{len(groups):05}.safetensors": group for n, group in enumerate(groups, 1)}


def index_of(files: Mapping[str, Tensors]) -> dict[str, Any]:
    weight_map = {name: file for file, tensors in files.items() for name in tensors}
    total = sum(size_of(tensor) for tensors in files.values() for tensor in tensors.values())
    return {"metadata": {"total_size": total}, "weight_map": weight_map}


def write_tensors(path: Path, tensors: Tensors) -> None:
    # The library refuses strided tensors, and two that share storage.
    copies = {name: t.whole().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    save_file(copies, path, metadata={"format": "pt"})
    # The library creates files that only their owner can read.
    path.chmod(path.parent.stat().st_mode & 0o666)
