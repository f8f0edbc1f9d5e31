"""Putting FlashAttention 3 or 4 in the place of torch's own version 2, where the GPU and a package allow."""

import functools
import importlib.util
import logging

import torch
from torch.nn import attention as torch_attention

from meshwright.kernels.attention import Spans, flash_attention, portable_attention

logger = logging.getLogger(__name__)
_PACKAGES = {"FA3": "flash_attn_interface", "FA4": "flash_attn.cute"}
_BY_MAJOR = {9: ("FA3", "FA4"), 10: ("FA4",)}
_TOLERANCE = 0.03  # Relative. bfloat16 gives about 0.004, and a wrong mask about 1.


@functools.cache
def activate_newest_flash(device: torch.device, head_dim: int) -> None:
    """Choose the version for the whole process, unless the user has chosen one through torch.

    What these packages support varies with their build and with torch, so each is tried on a small case.
    """
    if torch_attention.current_flash_attention_impl() is not None:
        return
    for version in _BY_MAJOR.get(torch.cuda.get_device_capability(device)[0], ()):
        if not _is_installed(_PACKAGES[version]):
            continue
        try:
            torch_attention.activate_flash_attention_impl(version)
            _check(device, head_dim)
        except Exception as error:  # The packages refuse a case with every kind of exception.
            logger.warning("%s is installed, but is not used: %s", _PACKAGES[version], error)
            if torch_attention.current_flash_attention_impl() is not None:
                torch_attention.restore_flash_attention_impl()
        else:
            logger.info("Attention uses FlashAttention %s.", version[-1])
            return


def _is_installed(module: str) -> bool:
    parent = module.partition(".")[0]
    return bool(importlib.util.find_spec(parent) and importlib.util.find_spec(module))


@torch.enable_grad()
def _check(device: torch.device, head_dim: int) -> None:
    """Compare forward and backward with plain attention, with grouped heads, extra keys and a window."""
    generator = torch.Generator().manual_seed(0)
    *exact, upstream = (
        torch.randn(tokens, heads, head_dim, generator=generator, device="cpu").bfloat16().float()
        for tokens, heads in ((48, 4), (64, 2), (64, 2), (48, 4))
    )
    bounds = [torch.tensor(ends, dtype=torch.int32, device="cpu") for ends in ([0, 9, 48], [0, 9, 64])]
    for window in (None, 5):
        results = []
        for kernel, place, dtype in (
            (flash_attention, device, torch.bfloat16),
            (portable_attention, torch.device("cpu"), torch.float32),
        ):
            q, k, v = (tensor.to(place, dtype, copy=True).requires_grad_() for tensor in exact)
            out = kernel(q, k, v, Spans(bounds[0].to(place), bounds[1].to(place), 64), window)
            results.append([out, *torch.autograd.grad(out, (q, k, v), upstream.to(out))])
        for found, expected in zip(*results, strict=True):
            if not (found.cpu().float() - expected).norm() < _TOLERANCE * expected.norm():
                raise ValueError("its results differ from plain attention's.")
