"""How meshwright calls `torch.compile`."""

from collections.abc import Callable
from typing import Any, Literal

import torch

from meshwright.runtime.device import is_accelerator
from meshwright.runtime.private import allow_graphs, mark_rows_dynamic

_GRAPHS = 32
"""For each function. Gemma 4 has several kinds of block and of norm, each trained and evaluated."""


def compiles(setting: bool | Literal["auto"], device: torch.device) -> bool:
    """Whether this value of `train.compile` means compiling on this device."""
    return is_accelerator(device) if setting == "auto" else setting


def compile_function(function: Callable[..., Any], keeps_order: bool = False) -> Callable[..., Any]:
    """Compile a function. A method gets one graph for its whole class, so more layers take no longer.

    Inductor reorders operators to save memory, which would undo an overlap with collectives that the function
    has arranged. `keeps_order` forbids that.
    """
    options: dict[str, Any] = {"reorder_for_peak_memory": False} if keeps_order else {}
    if torch.distributed.is_initialized():
        # When a peer hangs, launches block once the device's queue is full. This launcher would then keep
        # Python's lock, and so silence the watchdog of a healthy rank.
        options["use_static_cuda_launcher"] = False
    allow_graphs(_GRAPHS)
    compiled = torch.compile(function, options=options or None)

    def call(*args: Any, **kwargs: Any) -> Any:
        mark_rows_dynamic((args, kwargs))  # Micro-batches differ in rows, tokens and documents.
        return compiled(*args, **kwargs)

    return call
