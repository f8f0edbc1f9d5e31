"""Sources that were published in block-scaled float8 or in MXFP4, dequantised a box at a time.

The arithmetic is that of Transformers, through two routines that are not part of its public API.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from meshwright.errors import InputError
from meshwright.runtime.shards import Box
from meshwright.weights.lazy import LazyTensor

_MX_BLOCK = 32


def dequantized(tensors: dict[str, LazyTensor], settings: dict[str, Any]) -> dict[str, LazyTensor]:
    """`settings` is the source's `quantization_config`."""
    plain = dict(tensors)
    for name, tensor in tensors.items():
        if settings["quant_method"] == "mxfp4" and name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            if (scales := plain.pop(f"{stem}_scales", None)) and scales.shape == tensor.shape[:-1]:
                experts, outputs, blocks = scales.shape
                shape = experts, blocks * _MX_BLOCK, outputs
                plain[stem] = LazyTensor(shape, torch.bfloat16, partial(_read_mxfp4, plain.pop(name), scales))
        elif settings["quant_method"] == "fp8" and (scales := plain.pop(f"{name}_scale_inv", None)):
            block = _block_of(name, tensor, scales, settings.get("weight_block_size"))
            plain[name] = LazyTensor(
                tensor.shape, torch.float32, partial(_read_float8, tensor, scales, block)
            )
    return {name: tensor for name, tensor in plain.items() if not name.endswith("activation_scale")}


def _block_of(name: str, tensor: LazyTensor, scales: LazyTensor, block: Any) -> tuple[int, int]:
    rows, columns = block or tensor.shape[-2:]
    grid = (*tensor.shape[:-2], -(-tensor.shape[-2] // rows), -(-tensor.shape[-1] // columns))
    if tensor.dtype != torch.float8_e4m3fn or scales.shape != grid:
        raise InputError(
            f"{name} is {tensor.dtype} with scales of shape {list(scales.shape)}, and so not float8 in "
            f"blocks of {rows} × {columns}; use the unquantized model."
        )
    return rows, columns


def _whole_blocks(box: Box, block: tuple[int, ...]) -> tuple[Box, Box]:
    """The blocks that a box touches: counted in blocks, and in elements."""
    first = tuple(start // side for start, side in zip(box.start, block, strict=True))
    counts = tuple(
        -(-(a + n) // side) - f for a, n, side, f in zip(box.start, box.size, block, first, strict=True)
    )
    corner, size = (
        tuple(n * side for n, side in zip(values, block, strict=True)) for values in (first, counts)
    )
    return Box(first, counts), Box(corner, size)


def _read_float8(tensor: LazyTensor, scales: LazyTensor, block: tuple[int, int], box: Box) -> torch.Tensor:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    grid, wide = _whole_blocks(box, (*[1] * (len(box.size) - 2), *block))
    inside = wide.overlap(Box.whole(tensor.shape))
    assert inside is not None
    # Transformers takes only whole blocks, and the last ones of DeepSeek's matrices are short.
    margins = (0, wide.size[-1] - inside.size[-1], 0, wide.size[-2] - inside.size[-2])
    values, factors = F.pad(tensor.read(inside).float(), margins), scales.read(grid)
    factors = (factors.float() - 127).exp2() if factors.dtype == torch.uint8 else factors.float()
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=block))
    given = {"weight": [values], "weight$": [values], "weight_scale_inv": [factors]}  # Its key has changed.
    return Fp8Dequantize(quantizer).convert(given, full_layer_name="weight")["weight"][
        box.within(wide).slices
    ]


def _read_mxfp4(blocks: LazyTensor, scales: LazyTensor, box: Box) -> torch.Tensor:
    """The files hold [experts, outputs, blocks of inputs], and the model [experts, inputs, outputs]."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    grid, wide = _whole_blocks(box, (1, _MX_BLOCK, 1))
    start, size = ((values[0], values[2], values[1]) for values in (grid.start, grid.size))
    packed = blocks.read(Box((*start, 0), (*size, _MX_BLOCK // 2)))
    return convert_moe_packed_tensors(packed, scales.read(Box(start, size)))[box.within(wide).slices]
