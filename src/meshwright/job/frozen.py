"""A task's frozen models on this rank, split like the one that is trained. They are never saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from meshwright.checkpoint.store import find_checkpoint
from meshwright.config import Config
from meshwright.job.build import Model, build_model, without_masters
from meshwright.job.companions import Companion, naming
from meshwright.job.fill import fill_model, fill_rest, read_weights
from meshwright.job.pinning import first_weights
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
    if Frozen() not in [run.model for run in resolved.task.forward_passes().values()]:
        return None
    if (branch := first_weights(resolved.config)) is None:
        return None
    checkpoint = find_checkpoint(branch, runtime, checksums=False)
    return f"step {checkpoint.step}, saved at {checkpoint.run.time}"
