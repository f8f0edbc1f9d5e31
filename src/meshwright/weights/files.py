"""Safetensors files as lazy tensors, in both directions."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from meshwright.errors import InputError
from meshwright.runtime.shards import Box
from meshwright.weights.lazy import LazyTensor
from meshwright.weights.mappers import Tensors

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{
        "U8": torch.uint8,
        "BOOL": torch.bool,
        "F8_E4M3": torch.float8_e4m3fn,
        "F8_E8M0": torch.float8_e8m0fnu,
    },
}


def open_tensors(paths: Sequence[Path]) -> dict[str, LazyTensor]:
    """The tensors of these files by name. Only the headers are read."""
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


def split_into_files(tensors: dict[str, LazyTensor], max_bytes: int) -> tuple[dict[str, Tensors], Any]:
    """The tensors of each file, and the files' index."""
    pattern = "model{suffix}.safetensors"
    split = hub.split_state_dict_into_shards_factory(
        tensors, get_storage_size=size_of, filename_pattern=pattern, max_shard_size=max_bytes
    )
    index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    return {file: {n: tensors[n] for n in names} for file, names in split.filename_to_tensors.items()}, index


def write_tensors(path: Path, tensors: Tensors) -> None:
    # The library refuses strided tensors, and two that share storage.
    copies = {name: t.whole().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    save_file(copies, path, metadata={"format": "pt"})
    # The library creates files that only their owner can read.
    path.chmod(path.parent.stat().st_mode & 0o666)
