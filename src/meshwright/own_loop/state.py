"""The model and optimizer of a user's own loop in a checkpoint, under the names that the trainer uses."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import Shard as Sharded
from torch.optim import Optimizer

from meshwright.checkpoint.optimizer import encode_entry, read_optimizer_state
from meshwright.checkpoint.schema import MODEL, LoopState
from meshwright.checkpoint.store import Checkpoint
from meshwright.checkpoint.tree import loop_state, pack
from meshwright.checkpoint.writing import write_checkpoint
from meshwright.errors import InputError
from meshwright.parallel.fsdp import reshard
from meshwright.runtime.fit import check_fit
from meshwright.runtime.mesh import Axis
from meshwright.runtime.private import local_tensor
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Copies, Shard
from meshwright.weights.load import saved_shapes


def shard_of(name: str, tensor: Tensor, runtime: Runtime) -> Shard:
    """This rank's part of a tensor. A plain tensor may differ between ranks, and the main rank owns it."""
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
    with runtime.raise_on_all_ranks():
        shards, loop = _model_shards(model, runtime), LoopState(state)
        if optimizer is not None:
            names = _names(model, optimizer)
            loop.groups.extend(
                g | {"params": [names[p] for p in g["params"]]} for g in optimizer.param_groups
            )
            for weight, entries in optimizer.state.items():
                for key, value in entries.items():
                    if isinstance(value, DTensor) and value.shape != weight.shape:
                        rule = type(optimizer).__name__
                        raise InputError(f"{rule} keeps {key!r} sharded, but not in its weight's shape.")
                    if isinstance(value, Tensor) or type(value) in (int, float):
                        shards.append(shard_of(*encode_entry(names[weight], key, value), runtime))
                    else:
                        loop.rest.setdefault(names[weight], {})[key] = value
        packed, tensors = pack(vars(loop), runtime.is_main_process)
    write_checkpoint(folder, shards + tensors, {"step": state["step"], "loop": packed}, runtime)


def read_state(
    checkpoint: Checkpoint, model: nn.Module, optimizer: Optimizer | None, runtime: Runtime
) -> dict[str, Any]:
    """Load the model and the optimizer, and return the user's state. The trainer's has only the step."""
    loop = loop_state(checkpoint) or LoopState({"step": checkpoint.step})
    shards = _model_shards(model, runtime)
    check_fit(
        checkpoint.folder, checkpoint.under(MODEL), {s.name.removeprefix(MODEL): s.shape for s in shards}
    )
    if optimizer is None:
        checkpoint.read_into(shards)
        return loop.state
    names = _names(model, optimizer)
    ours = [[names[weight] for weight in group["params"]] for group in optimizer.param_groups]
    if ours != [group.get("params") for group in loop.groups]:
        raise InputError(f"{checkpoint.folder} holds no optimizer with these parameter groups.")
    state = read_optimizer_state(checkpoint, {w: shard_of(name, w, runtime) for w, name in names.items()})
    checkpoint.read_into(shards)
    optimizer.load_state_dict({"state": state, "param_groups": loop.groups})  # Names stand in for numbers.
    return loop.state


def _model_shards(model: nn.Module, runtime: Runtime) -> list[Shard]:
    reshard(model)
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    return [shard_of(MODEL + name, tensors[name], runtime) for name in saved_shapes(model) if name in tensors]


def _names(model: nn.Module, optimizer: Optimizer) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    held = [weight for group in optimizer.param_groups for weight in group["params"]]
    if not all(weight in names for weight in held):
        raise InputError("The optimizer holds weights that the model does not; make it after wrap_model.")
    return {weight: names[weight] for weight in held}
