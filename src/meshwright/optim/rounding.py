"""AdamW on bfloat16 weights with no float32 copy of them.

Rounding to the nearest value would drop every update below 1/256 of a weight. Rounding up or down at random,
in proportion to the distance, keeps them on average (arXiv:2010.06192).
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from meshwright.optim.skippable import SkippableOptimizer
from meshwright.runtime.seeds import derive_seed
from meshwright.runtime.shards import Shard


def round_stochastically(values: Tensor, generator: torch.Generator) -> Tensor:
    """Round float32 `values` to bfloat16, which is the upper half of their bits. This overwrites `values`."""
    bits = values.view(torch.int32)
    bits += torch.randint(1 << 16, bits.shape, generator=generator, dtype=torch.int32, device=bits.device)
    return bits.bitwise_and_(-(1 << 16)).view(torch.float32).bfloat16()


class StochasticAdamW(SkippableOptimizer):
    """AdamW that rounds its bfloat16 weights and moments stochastically."""

    def __init__(self, groups: Any, shards: Mapping[Tensor, Shard], seed: int, **defaults: Any) -> None:
        super().__init__(groups, defaults)
        self._shards, self._seed = shards, seed
        self._updated: list[Tensor] = []

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self._updated = []
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                self._update(weight, group)
                self._updated.append(weight)

    def forget_step(self) -> None:
        for weight in self._updated:
            self.state[weight]["step"] -= 1

    def _update(self, weight: Tensor, group: dict[str, Any]) -> None:
        state, shard = self.state[weight], self._shards[weight]
        if not state:
            state.update(
                step=torch.zeros(()), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
            )
        step, (beta1, beta2) = int(state["step"].add_(1)), group["betas"]
        assert weight.grad is not None
        grad = weight.grad.float().mul_(self.factor)
        mean = state["exp_avg"].float().lerp(grad, 1 - beta1)
        square = state["exp_avg_sq"].float().lerp(grad.square(), 1 - beta2)
        updated = weight.float().mul(1 - group["lr"] * group["weight_decay"])
        updated.addcdiv_(
            mean,
            (square / (1 - beta2**step)).sqrt_().add_(group["eps"]),
            value=-group["lr"] / (1 - beta1**step),
        )
        # Seeded by the shard's place, so that replicas and tied copies round alike and stay equal.
        generator = torch.Generator(weight.device).manual_seed(
            derive_seed(self._seed, step, shard.name, *shard.start)
        )
        for target, values in ((weight, updated), (state["exp_avg"], mean), (state["exp_avg_sq"], square)):
            is_rounded = target.dtype == torch.bfloat16
            self.store(target, round_stochastically(values, generator) if is_rounded else values)
