"""Capturing an engine's state for a checkpoint, and restoring it from one."""

import logging
from dataclasses import dataclass, replace

import torch

from meshwright.checkpoint.optimizer import encode_entry, read_optimizer_state
from meshwright.checkpoint.schema import MODEL, TaskState, TrainerState
from meshwright.checkpoint.store import Checkpoint
from meshwright.checkpoint.tree import pack, unpack
from meshwright.job.build import Model
from meshwright.job.fill import fill_rest, keyed, read_weights, require_same_scale, require_same_tokens
from meshwright.models.lora.names import is_adapter
from meshwright.runtime.private import map_tensors
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Shard
from meshwright.step.engine import Engine
from meshwright.step.progress import progress_of
from meshwright.step.task_calls import reports_loss

logger = logging.getLogger(__name__)
_ADAMW_KEYS = frozenset({"step", "exp_avg", "exp_avg_sq"})


@dataclass(frozen=True)
class Start:
    """The checkpoint that a run starts from."""

    checkpoint: Checkpoint
    resumed: bool
    """False for a branch from another run, which has a history of its own."""
    optimizer: bool
    """Whether to load the optimizer's state."""
    continues: bool = False
    """Whether a branch goes on from the checkpoint's step, and not from step 0."""
    changed: tuple[str, ...] = ()
    """The keys of the identity that a resume changes."""


def capture(engine: Engine, with_frozen: bool) -> tuple[list[Shard], TrainerState]:
    """Collect what a checkpoint holds. A collective call. The shards are the live tensors, not copies."""
    model, runtime = engine.model, engine.runtime
    kept = [s for s in model.weights.parameters if s.trainable or with_frozen or is_adapter(s.name)]
    kept += [shard for shard in model.weights.buffers if shard.name not in model.weights.transient]
    with runtime.raise_on_all_ranks():
        shards = keyed(kept) + [_optimizer_shard(*entry) for entry in engine.optimizers.state()]

    reports = reports_loss(runtime) and runtime.mesh.dp.rank == 0
    mine = [map_tensors(lambda t: t.detach().cpu(), engine.task.state_dict())] if reports else []
    (task,) = (state for states in runtime.all_gather_objects(mine) for state in states)
    pending = engine.metrics.reduce(runtime.mesh.world.group).cpu()
    packed, tensors = pack(vars(TaskState(task, pending)), runtime.is_main_process)
    return shards + tensors, TrainerState(
        step=engine.progress.step,
        config=engine.config.model_dump(mode="json", exclude={"code"}),
        own_model=engine.resolved.code.model is not None,
        base=model.provider.identity().get("model.source"),
        has_frozen=with_frozen,
        position=engine.progress.position,
        tokens=engine.progress.tokens,
        packed=packed,
        lowest_loss=engine.progress.lowest_loss,
        stale_evaluations=engine.progress.stale_evaluations,
        mixture=engine.progress.mixture,
        course=engine.progress.course,
    )


def restore(engine: Engine, start: Start | None) -> None:
    """Give a new engine its weights and state, from `start` as far as it has them. A collective call."""
    have: set[str] = set()
    if start is not None:
        with engine.runtime.raise_on_all_ranks():
            require_same_tokens(engine.config, start.checkpoint)
            have = read_weights(engine.model, start.checkpoint, start.resumed)
            if not start.resumed:
                require_same_scale(engine.config, start.checkpoint)
            if start.optimizer:
                _read_optimizer(engine, start.checkpoint)
            if (start.resumed or start.continues) and start.checkpoint.trainer:
                _read_progress(engine, start.checkpoint.trainer, start.checkpoint)
    fill_rest(
        engine.model, engine.config.train.seed, engine.runtime, have, start.checkpoint if start else None
    )
    engine.passes.fill()


def whole_weights(model: Model, runtime: Runtime) -> dict[str, torch.Tensor]:
    """The unsplit model's `state_dict`, on the host of every rank. A collective call."""
    mine = [s for s in model.all_shards() if s.name not in model.weights.transient]
    names = runtime.all_gather_objects([(shard.name, shard.aliases) for shard in mine], "pp")
    owned, whole = {shard.name: shard for shard in mine if shard.owner}, {}
    for name, aliases in dict.fromkeys(entry for stage in names for entry in stage):
        if name not in whole:
            part = owned.get(name)
            part = part and replace(part, local=part.local.to("cpu", copy=True))
            parts = list(filter(None, runtime.all_gather_objects(part)))
            whole[name] = parts[0].local.new_empty(parts[0].shape)
            for part in parts:
                whole[name][part.box.slices] = part.local
        whole |= dict.fromkeys(aliases, whole[name])
    return whole


def saves_frozen(engine: Engine, start: Start | None) -> bool:
    """Whether checkpoints hold the frozen weights. They must if a resume could not find them elsewhere."""
    wanted = engine.config.model.save_frozen
    is_known = engine.resolved.code.model is None or "model.source" in engine.model.provider.identity()
    frozen = {name for name in engine.model.shapes.keys() - engine.model.trained if not is_adapter(name)}
    inherited = start is not None and not frozen.isdisjoint(start.checkpoint.under(MODEL))
    return inherited or (not (engine.config.lora and is_known) if wanted is None else wanted)


def _optimizer_shard(weight: Shard, key: str, value: torch.Tensor | float) -> Shard:
    """An entry is split like its weight if it has the same shape. Otherwise one rank writes it whole."""
    name, tensor = encode_entry(weight.name, key, value)
    if tensor.shape == weight.local.shape:
        return replace(weight, name=name, local=tensor)
    return Shard.whole(name, tensor, weight.owner and not any(weight.start))


def _read_optimizer(engine: Engine, checkpoint: Checkpoint) -> None:
    optimizers, rule = engine.optimizers, engine.config.optimizer.model_dump(include={"name", "muon_except"})
    if checkpoint.trainer and any(checkpoint.trainer.setting("optimizer", key) != rule[key] for key in rule):
        logger.warning("%s has the state of another optimizer, so this one starts afresh.", checkpoint.folder)
        return
    state = read_optimizer_state(checkpoint, optimizers.shards)
    # A hand-written loop does not record its optimizer's class, and only AdamW's keys tell what they mean.
    kinds = {frozenset(entries) for entries in state.values() if entries}
    if checkpoint.trainer or (rule["name"] == "adamw" and optimizers.is_adamw and kinds <= {_ADAMW_KEYS}):
        optimizers.load(state)
    else:
        logger.warning(
            "The optimizer starts afresh: from a hand-written loop, only AdamW's state goes on, in AdamW."
        )


def _read_progress(engine: Engine, state: TrainerState, checkpoint: Checkpoint) -> None:
    engine.progress = progress_of(checkpoint, len(engine.progress.position))
    saved = unpack(TaskState, state.packed, checkpoint)
    engine.task.load_state_dict(map_tensors(lambda tensor: tensor.to(engine.runtime.device), saved.task))
    if engine.runtime.is_main_process and saved.metrics.shape == engine.metrics.buffer.shape:
        engine.metrics.buffer.copy_(saved.metrics)
