"""The optimizers and schedules of this rank's stages, stepped as one.

They work on the shards' plain local tensors, so that one fused call covers every mesh and no DTensor
dispatch is on the path. That is right for any rule that treats each element by itself.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from meshwright.config import Config
from meshwright.config.patterns import matches
from meshwright.errors import InputError
from meshwright.optim.muon import Muon
from meshwright.optim.rounding import StochasticAdamW
from meshwright.optim.schedules import rate_factor
from meshwright.optim.skippable import SkippableOptimizer
from meshwright.runtime import private
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Shard

OptimizerFactory = Callable[[list[dict[str, Any]]], Optimizer]
ScheduleFactory = Callable[[Optimizer, int], LRScheduler]
_NEED_WHOLE_MATRICES = ("Muon", "Adafactor", "LBFGS")


class Optimizers:
    def __init__(
        self,
        stages: Sequence[Sequence[Shard]],
        config: Config,
        runtime: Runtime,
        total_steps: int,
        factory: OptimizerFactory | None = None,
        schedule: ScheduleFactory | None = None,
    ) -> None:
        """`stages` holds each local stage's trained shards."""
        self._config, self._total_steps = config, total_steps
        self.shards = {shard.local: shard for stage in stages for shard in stage}
        self._optimizers: list[Optimizer] = []
        for stage in filter(None, stages):
            if factory:
                self._optimizers.append(factory(_groups(stage, config, spare_vectors=False)))
            else:
                self._optimizers += self._built_in(stage, runtime)
        self._peaks = [group["lr"] for group in self._groups]
        self._schedulers = [schedule(o, total_steps) for o in self._optimizers] if schedule else None
        self._step = 1
        for optimizer in self._optimizers if factory else ():
            if type(optimizer).__name__ in _NEED_WHOLE_MATRICES:
                self._require_whole(type(optimizer).__name__, list(self.shards.values()))

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _built_in(self, shards: Sequence[Shard], runtime: Runtime) -> list[Optimizer]:
        config, given = self._config, self._config.optimizer
        settings: dict[str, Any] = given.model_dump(include={"lr", "betas", "eps", "weight_decay"})
        matrices = [
            shard for shard in shards if given.name == "muon" and _suits_muon(shard, given.muon_except)
        ]
        optimizers: list[Optimizer] = []
        if matrices:
            rates = {"lr": given.lr, "weight_decay": given.weight_decay, "momentum": given.muon_momentum}
            optimizers.append(Muon(_groups(matrices, config), self.shards, runtime, **rates))
        if groups := _groups([shard for shard in shards if shard not in matrices], config):
            if any(tensor.dtype == torch.bfloat16 for tensor in self.shards):
                optimizers.append(StochasticAdamW(groups, self.shards, config.train.seed, **settings))
            else:
                optimizers.append(torch.optim.AdamW(groups, fused=True, **settings))
        return optimizers

    def allocate(self) -> None:
        """Make AdamW's state now. Left to its first step, it would fragment the memory of the activations."""
        for optimizer in self._optimizers:
            if _is_fused_adamw(optimizer) and not optimizer.state and not optimizer.defaults["amsgrad"]:
                for tensor in _tensors(optimizer):
                    moments = {key: torch.zeros_like(tensor) for key in ("exp_avg", "exp_avg_sq")}
                    optimizer.state[tensor] = {"step": tensor.new_zeros((), dtype=torch.float32), **moments}

    def go_to(self, step: int) -> float | None:
        """Set the rates of `step`, and return the first group's. A schedule has no state but the step."""
        if self._schedulers is None:
            factor = rate_factor(self._config.schedule, step, self._total_steps)
            for group, peak in zip(self._groups, self._peaks, strict=True):
                group["lr"] = peak * factor
        else:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for _, scheduler in itertools.product(range(self._step, step), self._schedulers):
                    scheduler.step()
        self._step = step
        return next((float(group["lr"]) for group in self._groups if not group.get("has_own_lr")), None)

    @property
    def skip_on_device(self) -> bool:
        """Whether `step` obeys `applies`. With a user's optimizer, the caller may have to read it first."""
        return all(_is_fused_adamw(o) or isinstance(o, SkippableOptimizer) for o in self._optimizers)

    def step(self, factor: Tensor, applies: Tensor) -> None:
        """Update with the gradients times `factor`, which both averages and clips them."""
        for optimizer in self._optimizers:
            if _is_fused_adamw(optimizer):
                private.scale_or_skip(optimizer, (1 / factor).float(), (~applies).float())
            elif isinstance(optimizer, SkippableOptimizer):
                optimizer.factor, optimizer.applies = factor.float(), applies
            elif gradients := [tensor.grad for tensor in _tensors(optimizer) if tensor.grad is not None]:
                private.foreach_mul_(gradients, factor.float())
            optimizer.step()

    def forget_step(self) -> None:
        """Call this once the host knows that the device skipped the last `step`."""
        for optimizer in self._optimizers:
            if isinstance(optimizer, SkippableOptimizer):
                optimizer.forget_step()

    @property
    def is_adamw(self) -> bool:
        """Whether every weight's state is AdamW's: a step and two moments."""
        return all(
            type(optimizer) in (torch.optim.AdamW, StochasticAdamW) and not optimizer.defaults.get("amsgrad")
            for optimizer in self._optimizers
        )

    def state(self) -> Iterator[tuple[Shard, str, Tensor | float]]:
        """The weight, key and value of each entry of the state. Refuses what a checkpoint cannot hold."""
        for optimizer in self._optimizers:
            rule = type(optimizer).__name__
            for tensor, entries in optimizer.state.items():
                for key, value in entries.items():
                    if not isinstance(value, Tensor | int | float | None):
                        kind = type(value).__name__
                        raise InputError(
                            f"{rule} keeps a {kind} as {key!r}; only tensors and numbers are saved."
                        )
                    if isinstance(value, Tensor) and value.ndim and value.shape != tensor.shape:
                        self._require_whole(rule, [self.shards[tensor]])
                    if value is not None:
                        yield self.shards[tensor], key, value

    def load(self, state: Mapping[str, dict[str, Any]]) -> None:
        """Take the entries that `state` has for each weight's name."""
        for optimizer in self._optimizers:
            saved = optimizer.state_dict()
            for index, tensor in enumerate(_tensors(optimizer)):
                if entries := state[self.shards[tensor].name]:
                    saved["state"][index] = saved["state"].get(index, {}) | entries
            optimizer.load_state_dict(saved)

    def _require_whole(self, rule: str, shards: list[Shard]) -> None:
        for shard in shards:
            if shard.shape != tuple(shard.local.shape):
                raise InputError(
                    f"{rule} needs whole matrices, but this layout splits {shard.name}; use dp_shard=1 and "
                    "dp_replicate=-1, or an element-wise optimizer."
                )


def _tensors(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _is_fused_adamw(optimizer: Optimizer) -> bool:
    return type(optimizer) is torch.optim.AdamW and bool(optimizer.defaults["fused"])


def _suits_muon(shard: Shard, excepted: Sequence[str]) -> bool:
    names = (shard.name, *shard.aliases)
    return len(shard.shape) in (2, 3) and not any(matches(n, pattern) for n in names for pattern in excepted)


def _groups(shards: Sequence[Shard], config: Config, spare_vectors: bool = True) -> list[dict[str, Any]]:
    """torch's parameter groups, with names. Only what differs from the optimizer's defaults is set."""
    groups: dict[tuple[Any, ...], list[tuple[str, Tensor]]] = {}
    for shard in shards:
        settings = {"weight_decay": 0.0} if spare_vectors and len(shard.shape) < 2 else {}
        names = (shard.name, *shard.aliases)
        for group in config.optimizer.groups:
            if any(matches(name, group.match) for name in names):
                settings |= group.model_dump(exclude={"match"}, exclude_none=True)
                break
        groups.setdefault(tuple(sorted(settings.items())), []).append((shard.name, shard.local))
    return [
        {"params": members, "has_own_lr": "lr" in dict(key), **dict(key)} for key, members in groups.items()
    ]
