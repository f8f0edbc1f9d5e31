"""What a checkpoint holds of a job, and putting it back.

Tensors are `model/<name>`, `optimizer/<name>/<key>` and `task/<number>`; all else is JSON.
"""

from dataclasses import replace
from typing import Any

import torch

from meshwright.checkpoint.store import Checkpoint
from meshwright.errors import InputError
from meshwright.models.lora import is_adapter
from meshwright.runtime.private import map_tensors
from meshwright.runtime.shards import Shard
from meshwright.train.assemble import Model, fill_model
from meshwright.train.job import Job, Progress
from meshwright.train.saving import Start
from meshwright.weights.mappers import list_names


def identity(job: Job) -> dict[str, Any]:
    """Every setting that decides the result. A resume must find them unchanged."""
    config, resolved = job.config, job.resolved
    sections = {
        "train": config.train.model_dump(include={"seed", "global_batch_size", "max_grad_norm"}),
        "data": config.data.model_dump(include={"seq_len", "pack", "shuffle"}),
        "model": {"freeze": config.model.freeze},
        "optimizer": config.optimizer.model_dump(),
        "schedule": config.schedule.model_dump(),
        "lora": config.lora.model_dump() if config.lora else {},
    }
    settings = {
        f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()
    }
    return {
        "train.steps": resolved.total_steps,
        **settings,
        **resolved.datasets.identity,
        **resolved.provider.identity(),
    }


def capture(job: Job, with_frozen: bool) -> tuple[list[Shard], dict[str, Any]]:
    """A collective call. The shards are the live tensors, not copies."""
    model, runtime = job.model, job.runtime
    kept = [s for s in model.weights.parameters if s.trainable or with_frozen]
    kept += [shard for shard in model.weights.buffers if shard.name not in model.weights.transient]
    with runtime.together():
        shards = _prefixed("model", kept) + _prefixed("optimizer", job.optimizers.state())

    reports = job.passes.counts and runtime.mesh.dp.rank == 0
    mine = map_tensors(lambda t: t.detach().cpu(), job.task.state_dict()) if reports else None
    task = next(state for state in runtime.all_gather_objects(mine) if state is not None)
    tensors: list[torch.Tensor] = []
    # Metrics that are waiting for the next logging step belong to the run too.
    packed = _pack({"task": task, "metrics": job.metrics.reduce(runtime.mesh.world.group)()}, tensors)
    shards += [
        Shard(f"task/{number}", tuple(t.shape), (0,) * t.ndim, t, runtime.is_main_process)
        for number, t in enumerate(tensors)
    ]
    return shards, {
        "config": job.config.model_dump(mode="json", exclude={"code"}),
        "own_model": job.resolved.code.model is not None,
        "base": model.provider.identity().get("model.source"),
        "has_frozen": with_frozen,
        "position": job.progress.position,
        "tokens": job.progress.tokens,
        "packed": packed,
    }


def restore(job: Job, start: Start | None) -> None:
    """Give a new job its first weights, from a checkpoint as far as there is one. A collective call."""
    have: set[str] = set()
    if start is not None:
        with job.runtime.together():
            have = read_weights(job.model, start.checkpoint, start.resumed)
            if start.optimizer:
                _read_optimizer(job, start.checkpoint)
            if start.resumed:
                _read_progress(job, start.checkpoint)
    fill_model(job.model, job.config.train.seed, job.runtime, have)


def saves_frozen(job: Job, start: Start | None) -> bool:
    """Frozen weights that came from a checkpoint cannot be had from the source again, so they stay."""
    wanted = job.config.model.save_frozen
    inherited = start is not None and any(
        f"model/{name}" in start.checkpoint.tensors for name in job.model.shapes.keys() - job.model.trained
    )
    return inherited or (job.config.lora is None if wanted is None else wanted)


def read_weights(model: Model, checkpoint: Checkpoint, exact: bool) -> set[str]:
    """Returns the names that were read. Unless `exact`, the model may have adapters that are new."""
    stored = {key.removeprefix("model/") for key in checkpoint.tensors if key.startswith("model/")}
    has_frozen = checkpoint.state.get("has_frozen", True)
    needed = model.shapes.keys() if has_frozen else model.trained if exact else set()
    missing = [name for name in needed - stored if exact or not is_adapter(name)]
    extra = stored - model.shapes.keys() - model.weights.buffer_names
    if missing or extra:
        parts = [f"lacks {list_names(missing)}"] * bool(missing) + [f"also has {list_names(extra)}"] * bool(
            extra
        )
        raise InputError(f"{checkpoint.folder} does not fit the model: it {' and '.join(parts)}.")
    base, ours = checkpoint.state.get("base"), model.provider.identity().get("model.source")
    if not has_frozen and base != ours:
        raise InputError(f"{checkpoint.folder} holds only what was trained on top of {base}, not of {ours}.")
    checkpoint.read_into(_prefixed("model", [shard for shard in model.shards if shard.name in stored]))
    return stored


def _read_optimizer(job: Job, checkpoint: Checkpoint) -> None:
    prefix = "optimizer/"
    shapes = {
        k.removeprefix(prefix): tuple(e.shape) for k, e in checkpoint.tensors.items() if k.startswith(prefix)
    }
    job.optimizers.load(
        shapes, lambda name, shard: checkpoint.read(prefix + name, shard.box if shard else None)
    )


def _read_progress(job: Job, checkpoint: Checkpoint) -> None:
    state, sources = checkpoint.state, len(job.progress.position)
    position = (*state["position"], *[0] * sources)[:sources]  # With `allow_changes` the sources may differ.
    job.progress = Progress(position, state["step"], state["tokens"])
    unpacked = _unpack(state["packed"], checkpoint)
    job.task.load_state_dict(map_tensors(lambda tensor: tensor.to(job.runtime.device), unpacked["task"]))
    if job.runtime.is_main_process and unpacked["metrics"].shape == job.metrics.buffer.shape:
        job.metrics.buffer.copy_(unpacked["metrics"])


def _prefixed(prefix: str, shards: list[Shard]) -> list[Shard]:
    return [replace(shard, name=f"{prefix}/{shard.name}") for shard in shards]


def _pack(value: Any, tensors: list[torch.Tensor]) -> Any:
    """A tree as JSON, with its tensors moved to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return {"tensor": len(tensors) - 1}
    if isinstance(value, dict):
        return {"dict": [[_pack(key, tensors), _pack(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_pack(item, tensors) for item in value]}
    if isinstance(value, float):
        return {"float": repr(float(value))}  # JSON has no infinity.
    if isinstance(value, str | int | None):
        return value
    raise InputError(
        f"A task's state may hold tensors, numbers, text, lists and dicts; not a {type(value).__name__}."
    )


def _unpack(value: Any, checkpoint: Checkpoint) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return checkpoint.read(f"task/{content}")
    if kind == "float":
        return float(content)
    if kind == "dict":
        return {_unpack(key, checkpoint): _unpack(item, checkpoint) for key, item in content}
    return (list if kind == "list" else tuple)(_unpack(item, checkpoint) for item in content)
