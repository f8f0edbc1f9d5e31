"""The model and optimizer of a user's own loop in a checkpoint, under the names that the trainer uses."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import Shard as Sharded
from torch.optim import Optimizer

from meshwright.checkpoint.store import Checkpoint, write_checkpoint
from meshwright.checkpoint.tree import pack, unpack
from meshwright.errors import InputError
from meshwright.parallel.fsdp import reshard
from meshwright.runtime.fit import check_fit
from meshwright.runtime.mesh import Axis
from meshwright.runtime.private import local_tensor
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Copies, Shard
from meshwright.weights.load import saved_shapes


def shard_of(name: str, tensor: Tensor, runtime: Runtime) -> Shard:
    """Of a plain tensor, such as a running mean that differs between ranks, the main rank's counts."""
    start, owner, copies = [0] * tensor.ndim, runtime.is_main_process, None
    if isinstance(tensor, DTensor):
        mesh, (*outer, last) = tensor.device_mesh, tensor.placements
        if mesh.size() != runtime.world_size or last != Sharded(0) or set(outer) - {Replicate()}:
            raise InputError(f"{name} is placed as {tensor.placements}, which wrap_model did not do.")
        *replica, rank = mesh.get_coordinate() or [0]
        start[0], owner = min(-(-len(tensor) // mesh.shape[-1]) * rank, len(tensor)), not any(replica)
        copies = Copies.along(
            Axis("dp_replicate", *place) for place in zip(replica, mesh.shape, strict=False)
        )
    return Shard(name, tuple(tensor.shape), tuple(start), local_tensor(tensor).detach(), owner, copies=copies)


def write_state(
    folder: Path, model: nn.Module, optimizer: Optimizer | None, state: dict[str, Any], runtime: Runtime
) -> None:
    with runtime.together():
        shards, small = _model_shards(model, runtime), dict[str, Any](state=state)
        if optimizer is not None:
            names = _names(model, optimizer)
            small["groups"] = [
                g | {"params": [names[p] for p in g["params"]]} for g in optimizer.param_groups
            ]
            small["rest"] = rest = {name: dict[str, Any]() for name in names.values()}
            for weight, entries in optimizer.state.items():
                for key, value in entries.items():
                    if isinstance(value, Tensor) and value.shape == weight.shape:
                        shards.append(shard_of(f"optimizer/{names[weight]}/{key}", value, runtime))
                    elif isinstance(value, DTensor):
                        rule = type(optimizer).__name__
                        raise InputError(f"{rule} keeps {key!r} sharded, but not in its weight's shape.")
                    else:
                        rest[names[weight]][key] = value
        packed, tensors = pack(small, runtime.is_main_process)
    write_checkpoint(folder, shards + tensors, {"step": state["step"], "loop": packed}, runtime)


def read_state(
    checkpoint: Checkpoint, model: nn.Module, optimizer: Optimizer | None, runtime: Runtime
) -> dict[str, Any]:
    """A trainer's checkpoint gives the weights only."""
    small = unpack(checkpoint.state.get("loop"), checkpoint) or {"state": {"step": checkpoint.state["step"]}}
    shards = _model_shards(model, runtime)
    stored = {key: entry for key, entry in checkpoint.tensors.items() if key.startswith("model/")}
    check_fit(checkpoint.folder, stored, {shard.name: shard.shape for shard in shards})
    saved = None if optimizer is None else _optimizer_state(checkpoint, small, model, optimizer, runtime)
    checkpoint.read_into(shards)
    if optimizer is not None and saved is not None:
        optimizer.load_state_dict(saved)
    return small["state"]


def _optimizer_state(
    checkpoint: Checkpoint, small: dict[str, Any], model: nn.Module, optimizer: Optimizer, runtime: Runtime
) -> dict[str, Any]:
    """As `load_state_dict` takes it, with names where torch would number the weights."""
    names = _names(model, optimizer)
    ours = [[names[weight] for weight in group["params"]] for group in optimizer.param_groups]
    if ours != [group["params"] for group in small.get("groups", ())]:
        raise InputError(f"{checkpoint.folder} holds no optimizer with these parameter groups.")
    weights, state, shards = {name: weight for weight, name in names.items()}, small["rest"], []
    for path, entry in checkpoint.tensors.items():
        if path.startswith("optimizer/"):
            name, _, key = path.removeprefix("optimizer/").rpartition("/")
            state[name][key] = torch.zeros_like(weights[name], dtype=entry.dtype)
            shards.append(shard_of(path, state[name][key], runtime))
    checkpoint.read_into(shards)
    return {"state": state, "param_groups": small["groups"]}


def _model_shards(model: nn.Module, runtime: Runtime) -> list[Shard]:
    reshard(model)
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    return [
        shard_of(f"model/{name}", tensors[name], runtime) for name in saved_shapes(model) if name in tensors
    ]


def _names(model: nn.Module, optimizer: Optimizer) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    held = [weight for group in optimizer.param_groups for weight in group["params"]]
    if not all(weight in names for weight in held):
        raise InputError("The optimizer holds weights that the model does not; make it after wrap_model.")
    return {weight: names[weight] for weight in held}
