"""The blocks' projections in float8, through torchao. Everything else keeps its dtype."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from meshwright.errors import InputError
from meshwright.runtime.device import has_float8

Linear = Callable[[Tensor, Tensor], Tensor]


def require_torchao() -> Any:
    try:
        from torchao.float8 import float8_linear
    except ImportError:
        raise InputError("train.float8 needs torchao; install meshwright[float8].") from None
    return float8_linear


def float8_linear(recipe: str, device: torch.device, plain: Linear) -> Linear:
    """`F.linear` in float8. A device without such products emulates them, with the same rounding."""
    torchao = require_torchao()
    config = replace(torchao.Float8LinearConfig.from_recipe_name(recipe), emulate=not has_float8(device))
    settings = torchao.Float8Linear(16, 16, bias=False, device="meta", config=config).linear_mm_config
    product = torchao.matmul_with_hp_or_float8_args

    def linear(x: Tensor, weight: Tensor) -> Tensor:
        if weight.shape[0] % 16 or weight.shape[1] % 16:  # The kernels refuse other sizes.
            return plain(x, weight)
        return product.apply(x, weight.T, settings, config)

    return linear
