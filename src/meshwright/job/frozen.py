"""A task's frozen models on this rank, split like the one that is trained. They are never saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from meshwright.checkpoint.store import Checkpoint, find_checkpoint
from meshwright.config import Config
from meshwright.errors import InputError
from meshwright.job.build import Model, build_model, without_masters
from meshwright.job.companions import Companion, naming
from meshwright.job.fill import fill_model, fill_rest, read_weights
from meshwright.job.pinning import REFERENCE, first_weights
from meshwright.job.resolve import Resolved
from meshwright.runtime.private import foreach_copy_
from meshwright.runtime.session import Runtime
from meshwright.tasks.task import Frozen


class FrozenModel:
    """Making one and `fill` are collective calls."""

    model: Model
    held: Model
    """The model again, with only the shards that it does not share with the trained one."""

    def fill(self) -> None:
        raise NotImplementedError

    @contextmanager
    def in_use(self) -> Iterator[None]:
        yield


class _Other(FrozenModel):
    def __init__(self, companion: Companion, resolved: Resolved, runtime: Runtime) -> None:
        self._name, self._runtime = companion.name, replace(runtime, layout=runtime.layout.for_other_model())
        job = replace(resolved, config=companion.config, provider=companion.provider, adapter=None)
        self.model = self.held = build_model(job, self._runtime)

    def fill(self) -> None:
        with naming(self._name):
            fill_model(self.model, 0, self._runtime)


class _InitialCopy(FrozenModel):
    """A second model, with the weights that the run began with."""

    def __init__(self, resolved: Resolved, runtime: Runtime) -> None:
        self._config, self._runtime = resolved.config, runtime
        self.model = self.held = build_model(
            replace(resolved, config=without_masters(resolved.config)), runtime
        )

    def fill(self) -> None:
        have, checkpoint = set[str](), None
        if (branch := first_weights(self._config)) is not None:
            checkpoint = find_checkpoint(branch, self._runtime)
            with self._runtime.raise_on_all_ranks():
                have = read_weights(self.held, checkpoint, exact=False)
        fill_rest(self.held, self._config.train.seed, self._runtime, have, checkpoint)


class _InitialAdapters(_InitialCopy):
    """The trained model itself, which gets the first values of what training changes for each pass."""

    def __init__(self, model: Model, config: Config, runtime: Runtime) -> None:
        self._config, self._runtime, weights = config, runtime, model.weights
        changing = [*weights.trainable, *(s for s in weights.buffers if s.name not in weights.transient)]
        self._live = [shard.local for shard in changing]
        self.model = model
        self.held = replace(model, shards=[replace(s, local=s.local.clone()) for s in changing], quantized=[])

    @contextmanager
    def in_use(self) -> Iterator[None]:
        trained = [tensor.new_empty(tensor.shape) for tensor in self._live]
        self._copy(trained, self._live)
        try:
            self._copy(self._live, [shard.local for shard in self.held.shards])
            self.model.weights.publish()
            yield
        finally:
            self._copy(self._live, trained)
            self.model.weights.publish()

    @staticmethod
    def _copy(targets: list, sources: list) -> None:
        if targets:  # A stage may have no adapter.
            foreach_copy_(targets, sources)


def build_frozen(wanted: Frozen, trained: Model, resolved: Resolved, runtime: Runtime) -> FrozenModel:
    if wanted.source is not None:
        return _Other(resolved.companions[wanted], resolved, runtime)
    if resolved.config.lora:
        return _InitialAdapters(trained, resolved.config, runtime)
    return _InitialCopy(resolved, runtime)


def reference_origin(resolved: Resolved, runtime: Runtime) -> str | None:
    """If the initial weights are a reference and come from a checkpoint, what tells it from any other."""
    if not _runs_first_weights(resolved) or (branch := first_weights(resolved.config)) is None:
        return None
    checkpoint = find_checkpoint(branch, runtime, checksums=False)
    return f"step {checkpoint.step}, saved at {checkpoint.run.time}"


def _runs_first_weights(resolved: Resolved) -> bool:
    return Frozen() in [run.model for run in resolved.task.forward_passes().values()]


def require_same_frozen(resolved: Resolved, runtime: Runtime, checkpoint: Checkpoint) -> None:
    """Refuse to judge a checkpoint against other frozen models than it was trained with."""
    now: dict[str, Any] = {k: v for other in resolved.companions.values() for k, v in other.identity.items()}
    if _runs_first_weights(resolved):
        now[REFERENCE] = reference_origin(resolved, runtime)
        now["lora.init_from"] = resolved.adapter and resolved.adapter.identity
        now["model.source"] = resolved.provider.identity().get("model.source")
    for key, value in now.items():
        then = checkpoint.run.identity.get(key)
        if then not in (None, value) and not resolved.config.checkpoint.allow_changes:
            raise InputError(
                f"{checkpoint.folder} was trained against another frozen model ({key}: was {then}, is "
                f"{value}). Restore that, or set checkpoint.allow_changes=true to use the new one."
            )


def require_same_draw(resolved: Resolved, parent: Checkpoint) -> None:
    """A branch that continues keeps its parent's reference, which may be drawn from the seed."""
    config, then = resolved.config, parent.run.identity.get("train.seed")
    is_drawn = _runs_first_weights(resolved) and not (config.model.source or first_weights(config))
    if is_drawn and then != config.train.seed:
        raise InputError(f"train.seed={config.train.seed} would draw another reference model; use {then}.")
