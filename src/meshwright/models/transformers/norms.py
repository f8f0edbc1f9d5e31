"""The RMSNorms of a Transformers model. Uncompiled, each would save its activations twice.

Every family has a class of its own, so a norm is recognised by what it computes.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.kernels.elementwise import plain_rms_norm, rms_norm
from meshwright.models.transformers import trials
from meshwright.models.transformers.tensor import mixed


class LeanNorm(nn.Module):
    """It is mixed into the norm's class. In half precision the family's own order of rounding is kept."""

    weight: Tensor
    eps_and_offset: tuple[float, int]

    def forward(self, x: Tensor) -> Tensor:
        is_exact = x.dtype == self.weight.dtype == torch.float32
        if torch.compiler.is_compiling() or not is_exact or x.ndim < 2 or x.shape[-1:] != self.weight.shape:
            return super().forward(x)
        eps, offset = self.eps_and_offset
        return rms_norm(x, self.weight + offset if offset else self.weight, eps)


@trials.trying()
def use_lean_norms(model: Any) -> None:
    for module in model.modules():
        if "RMSNorm" in type(module).__name__ and (found := _eps_and_offset(module)):
            module.__class__ = mixed(LeanNorm, module.__class__)
            module.eps_and_offset = found


def _eps_and_offset(norm: Any) -> tuple[float, int] | None:
    """Gemma adds 1 to its weight. None for a norm that does more, such as a gated or a grouped one."""
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    has_one_weight = list(norm.state_dict()) == ["weight"] and norm.weight.ndim == 1
    if not (eps and has_one_weight and len(inspect.signature(norm.forward).parameters) == 1):
        return None
    weight = torch.linspace(0.5, 2, len(norm.weight))
    x = torch.stack([weight.square(), weight * eps**0.5])[None]  # The second row shows how `eps` is used.
    try:
        found = torch.func.functional_call(norm, {"weight": weight}, (x,))
    except Exception:  # It wants another shape.
        return None
    fits = (
        offset for offset in (0, 1) if trials.is_close(found, plain_rms_norm(x, weight + offset, eps), 1e-6)
    )
    return next(((eps, offset) for offset in fits), None)
