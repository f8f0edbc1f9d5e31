"""Data parallel: FSDP2 over `dp_shard × cp`, replicated over `dp_replicate`, with gradients summed."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from meshwright.errors import InputError
from meshwright.parallel.splits import holds_experts
from meshwright.runtime.private import reduce_unused_weights
from meshwright.runtime.session import Runtime


def shard_stage(stage: nn.Module, blocks: Sequence[nn.Module], runtime: Runtime) -> None:
    """Make FSDP units of the experts, the blocks, and the rest. Weights on a one-rank mesh stay plain."""
    layout, mesh = runtime.layout, runtime.mesh
    experts = [module for module in stage.modules() if holds_experts(module)]
    inner = {part for module in experts for child in module.children() for part in child.modules()}
    experts = [module for module in experts if module not in inner]
    if mesh.dense is None and not (experts and mesh.experts):
        return
    check_shardable(stage)
    policy = precision_policy(runtime.dtype, getattr(torch, layout.reduce_dtype))
    frees = reshards(runtime)
    if mesh.experts is not None:
        shard = partial(fully_shard, mesh=mesh.experts, mp_policy=policy, reshard_after_forward=frees)
        for module in experts:
            shard(module, shard_placement_fn=_even_dim(mesh.edp_shard.size))
    expert_weights = {p for module in experts for p in module.parameters()}
    if mesh.dense is not None:
        plain = set() if mesh.experts else expert_weights
        shard_model(stage, blocks, frees, mesh=mesh.dense, mp_policy=policy, ignored_params=plain)
    else:  # An empty root, through which a pipeline drives the experts' units.
        plain = set(stage.parameters()) - expert_weights
        shard_model(stage, [], False, mesh=mesh.experts, mp_policy=policy, ignored_params=plain)
    if mesh.ep.size > 1:
        _prefetch_in_forward(stage, blocks)
    for unit in units(stage):
        unit.set_gradient_divide_factor(1)
        unit.set_force_sum_reduction_for_comms(True)


def shard_model(model: nn.Module, blocks: Sequence[nn.Module], reshards_blocks: bool, **options: Any) -> None:
    """Make an FSDP unit of each block, and one of the rest. The `options` go to `fully_shard`."""
    for block in _untied(blocks, model):
        fully_shard(block, reshard_after_forward=reshards_blocks, **options)
    fully_shard(model, reshard_after_forward=False, **options)  # Backward starts with the root's weights.
    for unit in units(model):
        reduce_unused_weights(unit)


def precision_policy(param_dtype: torch.dtype, reduce_dtype: torch.dtype) -> MixedPrecisionPolicy:
    return MixedPrecisionPolicy(param_dtype, reduce_dtype, cast_forward_inputs=False)


def _prefetch_in_forward(stage: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """Have each block start to gather the next one's weights.

    FSDP by itself overlaps a gather only while the host runs ahead of the device, and under `ep` the host
    waits in every layer. Backward prefetches by itself.
    """
    for current, following in itertools.pairwise([stage, *blocks]):
        if isinstance(current, FSDPModule):
            current.set_modules_to_forward_prefetch(list(units(following)))


def check_shardable(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        if weight.ndim == 0:
            raise InputError(f"FSDP cannot shard the scalar parameter {name}; give it the shape (1,).")


def reshards(runtime: Runtime) -> bool:
    # Zero-bubble schedules silently lose gradients if a stage reshards after forward.
    return runtime.layout.pp == 1 and runtime.layout.reshard_after_forward is not False


def _untied(blocks: Sequence[nn.Module], model: nn.Module) -> list[nn.Module]:
    """The blocks that share no weight with anything outside. A tie must lie within one unit."""

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(p for _, p in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [block for block in blocks if all(everywhere[p] == n for p, n in uses(block).items())]


def _even_dim(ranks: int) -> Any:
    """Choose the dim to shard. With fewer experts than ranks, dim 0 would leave most ranks only padding."""
    return lambda p: Shard(1 if p.ndim > 1 and p.shape[0] % ranks and p.shape[1] % ranks == 0 else 0)


def units(stage: nn.Module) -> Iterator[FSDPModule]:
    return (module for module in stage.modules() if isinstance(module, FSDPModule))


def prepare_backward(stage: nn.Module, runtime: Runtime, is_last: bool) -> None:
    """Put off FSDP's reductions until the last micro-batch where possible. A pipeline does this itself."""
    if isinstance(stage, FSDPModule):
        now = is_last or (reshards(runtime) and runtime.mesh.fsdp.size > 1)
        stage.set_requires_gradient_sync(now)
        stage.set_reshard_after_backward(now)
        stage.set_requires_all_reduce(is_last)


def reshard(stage: nn.Module) -> None:
    """Drop gathered weights, which would go stale at the next update."""
    for unit in units(stage):
        unit.reshard()
