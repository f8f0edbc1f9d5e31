"""Computing in another dtype than a module's weights are kept in, where FSDP does not do it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from meshwright.runtime.private import replaced_parameters


def compute_in(module: nn.Module, dtype: torch.dtype, apart: Sequence[nn.Module] = ()) -> None:
    """Make `forward` use cast copies of the weights, except those of the modules in `apart`."""
    others = {inner for outer in apart for inner in outer.modules()}
    owners, forward = [owner for owner in module.modules() if owner not in others], module.forward

    def casting(*args: Any, **kwargs: Any) -> Any:
        with replaced_parameters(owners, lambda p: p.to(dtype) if p.is_floating_point() else p):
            return forward(*args, **kwargs)

    module.forward = casting


def keep_statistics_exact(model: nn.Module) -> None:
    """Running statistics stay in float32, and torch wants such a layer's weights to match them."""
    for module in model.modules():
        statistics = getattr(module, "running_mean", None)
        if isinstance(statistics, torch.Tensor):
            compute_in(module, statistics.dtype)
