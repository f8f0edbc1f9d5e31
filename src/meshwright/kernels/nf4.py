"""Frozen weights in four bits (arXiv:2305.14314), through bitsandbytes.

Each run of 64 values along a weight's last dim is a block of 36 bytes: 32 of codes, and a float32 scale. So a
packed weight can be cut like any other, along its other dims and between blocks.
"""

import functools
import importlib.util
import logging
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.errors import InputError
from meshwright.kernels.grouped import GROUPED_MM, looped

BLOCK, BLOCK_BYTES = 64, 36
SUFFIX = "_nf4"
"""A quantised weight is the parameter of its name with this ending."""


def require_bitsandbytes() -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("model.quantize needs bitsandbytes: pip install 'meshwright[quantize]'.")


@functools.cache
def _bitsandbytes() -> Any:
    """On some processors its import asks the Hub for a kernel that is not used here, unless that fails."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda r: "gemm_4bit" not in r.getMessage())
    earlier = {name: sys.modules[name] for name in sys.modules.keys() & {"kernels"}}
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("bitsandbytes.functional")
    finally:
        del sys.modules["kernels"]
        sys.modules.update(earlier)


def packed_width(width: int) -> int:
    return -(-width // BLOCK) * BLOCK_BYTES


def pack(values: Tensor) -> Tensor:
    blocks = F.pad(values.float(), (0, -values.shape[-1] % BLOCK)).reshape(-1, BLOCK)
    codes, state = _bitsandbytes().quantize_4bit(blocks, blocksize=BLOCK, quant_type="nf4")
    parts = codes.view(len(blocks), -1), state.absmax.view(-1, 1).view(torch.uint8)
    return torch.cat(parts, 1).view(*values.shape[:-1], -1)


def unpack(packed: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    blocks = packed.reshape(-1, BLOCK_BYTES)
    codes, scales = blocks[:, :-4].reshape(-1, 1), blocks[:, -4:].flatten().clone().view(torch.float32)
    state = _bitsandbytes().QuantState(scales, torch.Size([len(blocks), BLOCK]), None, BLOCK, "nf4", dtype)
    return (
        _bitsandbytes().dequantize_4bit(codes.contiguous(), state).view(*packed.shape[:-1], -1)[..., :width]
    )


@torch.library.custom_op("meshwright::nf4_product", mutates_args=())
def nf4_product(
    x: Tensor, packed: Tensor, width: int, transposed: bool, extra: Tensor | None, ends: Tensor | None
) -> Tensor:
    """`x @ weight.T + extra`, or if `transposed`, `x @ weight + extra`. With `ends`, for a stack of experts.

    It is one operator, so that neither autograd nor the compiler can keep the unpacked weight.
    """
    weight = unpack(packed, width, x.dtype)
    weight = weight.mT if transposed else weight
    if ends is not None:
        return (looped() if ends.is_cpu else GROUPED_MM).product(x, weight, ends)
    return x @ weight.T if extra is None else torch.addmm(extra, x, weight.T)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, packed, ctx.width, ctx.transposed, extra, ends = inputs
    ctx.has_extra = extra is not None
    ctx.save_for_backward(packed, ends)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (packed, ends), by_input = ctx.saved_tensors, None
    if ctx.needs_input_grad[0]:
        by_input = nf4_product(grad.contiguous(), packed, ctx.width, not ctx.transposed, None, ends)
    return by_input, None, None, None, grad if ctx.has_extra else None, None


nf4_product.register_autograd(_backward, setup_context=_save)
nf4_product.register_fake(
    lambda x, packed, width, transposed, *_: x.new_empty(
        x.shape[0], width if transposed else packed.shape[-2]
    )
)


def quantized_product(
    owner: Any,
    name: str,
    x: Tensor,
    transposed: bool,
    extra: Tensor | None = None,
    ends: Tensor | None = None,
) -> Tensor | None:
    """The product with the `owner`'s weight of this `name`, or None if that is not quantised."""
    if (packed := getattr(owner, name + SUFFIX, None)) is None:
        return None
    return nf4_product(x, packed, getattr(owner, name).shape[-1], transposed, extra, ends)
