"""Which kernels a device and a dtype get, and how fast its products can be."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.config.hardware import data_sheet_flops
from meshwright.kernels import products
from meshwright.kernels.attention import Spans, cpu_attention, flash_attention, portable_attention
from meshwright.runtime.device import is_accelerator


@dataclass(frozen=True)
class Kernels:
    """The functions that a model's arithmetic is made of, chosen once for a device and dtype."""

    matmul: products.Matmul = torch.mm
    linear: Callable[[Tensor, Tensor], Tensor] = F.linear
    attention: Callable[[Tensor, Tensor, Tensor, Spans, int | None], Tensor] = portable_attention
    grouped: Callable[[Tensor, Tensor, Tensor], Tensor] = products.looped_linear
    loss_chunk: int = 4096
    """Tokens whose logits exist at once."""


def choose_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if (
        device.type == "cuda"
        and dtype == torch.bfloat16
        and torch.cuda.get_device_capability(device) >= (8, 0)
    ):
        return Kernels(attention=flash_attention, grouped=products.grouped_linear)
    if device.type != "cpu":
        return Kernels()
    if _mkl_is_slow():
        grouped = partial(products.looped_linear, onednn=True)
        return Kernels(products.onednn_matmul, products.onednn_linear, cpu_attention, grouped, 512)
    return Kernels(attention=cpu_attention, loss_chunk=512)


def _mkl_is_slow() -> bool:
    """MKL leaves AVX-512 unused on AMD processors. oneDNN uses it."""
    info = Path("/proc/cpuinfo")
    if not (info.exists() and torch.backends.mkldnn.is_available()):
        return False
    with info.open() as file:
        return "AuthenticAMD" in file.read(256) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """What MFU is a share of: the data sheet's rate, or else the best of a few large products timed now."""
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
