"""FSDP for a loop of the user's own: gradients are averaged, and any optimizer works on the parameters."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy

from meshwright.config.patterns import check_matched, matches
from meshwright.errors import InputError
from meshwright.parallel import blocks
from meshwright.parallel.fsdp import check_shardable, precision_policy, reshard, shard_model
from meshwright.parallel.precision import compute_in, keep_statistics_exact
from meshwright.runtime.device import is_accelerator
from meshwright.runtime.environment import find_place
from meshwright.runtime.mesh import build_mesh
from meshwright.runtime.private import map_tensors
from meshwright.runtime.session import Runtime
from meshwright.runtime.transfer import upload

Strategy = Literal["full_shard", "shard_grad_op", "hybrid", "none"]
Recompute = Literal["none", "selective", "full"]
Wrap = Literal["auto"] | int | type[nn.Module] | str | Sequence[type[nn.Module] | str]
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def wrap_model(
    model: nn.Module,
    runtime: Runtime,
    strategy: Strategy | None,
    param_dtype: torch.dtype,
    reduce_dtype: torch.dtype,
    wrap: Wrap,
    recompute: Recompute,
    cpu_offload: bool,
) -> None:
    """Shard `model` in place. A collective call."""
    with runtime.raise_on_all_ranks():
        _check_choice("strategy", strategy, (None, *get_args(Strategy)))
        _check_choice("recompute", recompute, get_args(Recompute))
        _check_choice("param_dtype", param_dtype, _DTYPES)
        _check_choice("reduce_dtype", reduce_dtype, _DTYPES)
        _check_model(model, runtime, cpu_offload)
        chosen = _choose(model, wrap)
        inner = {module for block in chosen for module in block.modules() if module is not block}
        outermost = [block for block in chosen if block not in inner]
        if recompute != "none" and not outermost:
            raise InputError(f"recompute={recompute!r} works on blocks, and wrap={wrap!r} finds none.")
    replicas = _replicas(strategy, runtime)
    recomputed = [] if recompute == "none" else outermost
    casts = any(weight.is_floating_point() and weight.dtype != param_dtype for weight in model.parameters())
    if casts:
        keep_statistics_exact(model)
    for block in recomputed:
        if casts and not runtime.is_distributed:  # Backward runs a block again, outside the model's forward.
            compute_in(block, param_dtype)
        blocks.recompute(block, recompute)

    if runtime.is_distributed:
        _take_main_ranks_values(model, runtime)
        frees = strategy != "shard_grad_op" and runtime.layout.reshard_after_forward is not False
        mesh, policy = _mesh(replicas, runtime), precision_policy(param_dtype, reduce_dtype)
        offload = CPUOffloadPolicy(is_accelerator(runtime.device)) if cpu_offload else OffloadPolicy()
        shard_model(model, chosen, frees, mesh=mesh, mp_policy=policy, offload_policy=offload)
        model.register_forward_hook(_reshard_without_backward)
    else:
        model.to(runtime.device)
        if casts:
            compute_in(model, param_dtype, apart=recomputed)

    def prepared(tensor: Tensor) -> Tensor:
        tensor = upload(tensor, runtime.device)
        return tensor.to(param_dtype) if tensor.is_floating_point() else tensor

    model.register_forward_pre_hook(lambda _, *inputs: map_tensors(prepared, inputs), with_kwargs=True)
    vars(model)["is_wrapped"] = True


def _check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise InputError(f"{name}={value!r} is not one of {', '.join(map(repr, choices))}.")


def _check_model(model: nn.Module, runtime: Runtime, cpu_offload: bool) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"wrap_model takes an nn.Module, not a {type(model).__name__}.")
    if any(vars(module).get("is_wrapped") for module in model.modules()):
        raise InputError("The model, or a part of it, is wrapped already.")
    for name in ("tp", "pp", "cp", "ep"):
        if (degree := getattr(runtime.layout, name)) > 1:
            raise InputError(
                f"wrap_model is data parallel only; for distributed.{name}={degree}, use a Trainer."
            )
    if cpu_offload and is_accelerator(runtime.device) and not runtime.is_distributed:
        raise InputError("cpu_offload is done by FSDP, which one process does not use; start more ranks.")
    for name, weight in model.named_parameters():
        if weight.is_meta:
            raise InputError(f"{name} is on the meta device; wrap_model needs a model that has its weights.")
    check_shardable(model)  # Also in one process, so that a script which runs there runs on many ranks.


def _replicas(strategy: Strategy | None, runtime: Runtime) -> int:
    """The number of copies of the sharded weights. Refuses a strategy that the layout contradicts."""
    layout, ranks = runtime.layout, runtime.world_size
    if strategy == "hybrid" and layout.dp_replicate == 1:
        sizes = set(runtime.all_gather_objects(find_place().local_world_size))
        if len(sizes) > 1:
            raise InputError(
                "strategy='hybrid' needs as many ranks on each host, or distributed.dp_replicate."
            )
        return ranks // sizes.pop()
    replicas = ranks if strategy == "none" else 1 if strategy == "full_shard" else layout.dp_replicate
    if layout.dp_replicate not in (1, replicas):
        raise InputError(f"strategy={strategy!r} contradicts distributed.dp_replicate={layout.dp_replicate}.")
    frees = {"full_shard": True, "shard_grad_op": False}.get(str(strategy), layout.reshard_after_forward)
    if layout.reshard_after_forward not in (None, frees):
        raise InputError(f"strategy={strategy!r} contradicts distributed.reshard_after_forward.")
    return replicas


def _mesh(replicas: int, runtime: Runtime) -> DeviceMesh | None:
    shards = runtime.world_size // replicas
    degrees = {"dp_replicate": replicas, "dp_shard": shards, "edp_shard": shards}
    return build_mesh(runtime.layout.model_copy(update=degrees), runtime.device, runtime.groups).dense


def _choose(model: nn.Module, wrap: Wrap) -> list[nn.Module]:
    """The modules that `wrap` selects as blocks, with inner ones before those that contain them."""
    if wrap == "auto":
        return blocks.repeated_blocks(model)
    called = {
        name: module
        for name, module in reversed(list(model.named_modules()))
        if name
        and not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)
    }
    # Attention reads its projection's weight without calling it, which FSDP would not notice.
    uncalled = [m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)]
    called = {name: module for name, module in called.items() if module not in uncalled}
    if isinstance(wrap, int):
        chosen, taken = [], set[nn.Parameter]()
        for module in called.values():
            if sum(weight.numel() for weight in set(module.parameters()) - taken) >= max(wrap, 1):
                chosen.append(module)
                taken.update(module.parameters())
        return chosen
    found: set[str] = set()
    for rule in wrap if isinstance(wrap, list | tuple | set) else [wrap]:
        if isinstance(rule, str):
            check_matched("wrap", [rule], called)
            names = {name for name in called if matches(name, rule)}
            found |= {name for name in names if not any(name.startswith(f"{outer}.") for outer in names)}
        elif isinstance(rule, type) and any(isinstance(module, rule) for module in called.values()):
            found |= {name for name, module in called.items() if isinstance(module, rule)}
        else:
            raise InputError(f"wrap: {rule!r} is neither a name pattern nor a class of the model's modules.")
    return [module for name, module in called.items() if name in found]


@torch.no_grad()
def _take_main_ranks_values(model: nn.Module, runtime: Runtime) -> None:
    """Broadcast the main rank's tensors one at a time, since each rank may have drawn its own values."""
    for tensor in (*model.parameters(), *model.buffers()):
        copy = tensor.to(runtime.device, copy=True, memory_format=torch.contiguous_format)
        dist.broadcast(copy, 0, runtime.mesh.world.group)
        tensor.copy_(copy)


def _reshard_without_backward(model: nn.Module, *_: Any) -> None:
    """Only backward frees the root's gathered weights, which would go stale at the next update."""
    if not (torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters())):
        reshard(model)
