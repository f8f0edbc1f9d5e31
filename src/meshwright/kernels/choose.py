"""Which kernels a device and a dtype get, and how fast its products can be."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.config.hardware import data_sheet_flops
from meshwright.kernels import elementwise, products
from meshwright.kernels.attention import Spans, cpu_attention, flash_attention, portable_attention
from meshwright.kernels.cross_entropy import CrossEntropy, compiled_cross_entropy, in_place_cross_entropy
from meshwright.kernels.grouped import GROUPED_MM, Grouped, looped
from meshwright.kernels.sinks import CPU_PASSES, FLASH_PASSES, Passes, blockwise_passes
from meshwright.runtime.device import is_accelerator


@dataclass(frozen=True)
class Kernels:
    """The functions that a model's arithmetic is made of. The defaults work on any device, uncompiled."""

    matmul: products.Matmul = torch.mm
    float32_product: products.Matmul = products.float32_product
    add_product: Callable[[Tensor | None, Tensor, Tensor], Tensor] = products.add_product
    linear: Callable[[Tensor, Tensor], Tensor] = F.linear
    attention: Callable[[Tensor, Tensor, Tensor, Spans, int | None], Tensor] = portable_attention
    attention_with_sinks: Passes = blockwise_passes()  # noqa: RUF009
    grouped: Grouped = looped()  # noqa: RUF009
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] = elementwise.rms_norm
    swiglu: Callable[[Tensor, Tensor], Tensor] = elementwise.swiglu
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor] = elementwise.rotate
    cross_entropy: CrossEntropy = in_place_cross_entropy
    loss_chunk: int = 4096
    """How many tokens' logits exist at once."""


def choose_kernels(device: torch.device, dtype: torch.dtype, compiled: bool = False) -> Kernels:
    kernels = _for_device(device, dtype)
    if not compiled:
        return kernels
    return replace(
        kernels,
        rms_norm=elementwise.plain_rms_norm,
        swiglu=elementwise.plain_swiglu,
        rotate=elementwise.plain_rotate,
        cross_entropy=compiled_cross_entropy(),
    )


def _for_device(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cpu":
        kernels = Kernels(attention=cpu_attention, attention_with_sinks=CPU_PASSES, loss_chunk=512)
        if not _mkl_is_slow():
            return kernels
        return replace(
            kernels,
            matmul=products.onednn_matmul,
            add_product=partial(products.add_product, matmul=products.onednn_matmul),
            linear=products.onednn_linear if dtype == torch.float32 else F.linear,
            grouped=looped(onednn=True),
        )
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    if dtype != torch.bfloat16 or major < 8:
        return Kernels()
    # Elsewhere `grouped_mm` is a loop that reads the groups' sizes from the device in every call.
    grouped = GROUPED_MM if major in (9, 10) else looped()
    return Kernels(
        float32_product=products.half_to_float32_product,
        add_product=products.add_half_product,
        attention=flash_attention,
        attention_with_sinks=FLASH_PASSES,
        grouped=grouped,
    )


def _mkl_is_slow() -> bool:
    """MKL leaves AVX-512 unused on AMD processors. oneDNN uses it."""
    info = Path("/proc/cpuinfo")
    if not (info.exists() and torch.backends.mkldnn.is_available()):
        return False
    with info.open() as file:
        return "AuthenticAMD" in file.read(256) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The denominator of MFU: the data sheet's rate, or else the best of a few products timed now."""
    is_listed = device.type == "cuda" and dtype == torch.bfloat16
    if is_listed and (peak := data_sheet_flops(torch.cuda.get_device_name(device))):
        return peak
    size = 8192 if is_accelerator(device) else 768 if dtype == torch.float32 else 256
    a, matmul = torch.ones(size, size, device=device, dtype=dtype), choose_kernels(device, dtype).matmul
    best = float("inf")
    for _ in range(5):
        start = time.perf_counter()
        matmul(a, a.T)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best
