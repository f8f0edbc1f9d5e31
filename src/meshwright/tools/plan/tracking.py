"""Counting the bytes of live tensors while real code runs, on real tensors or on fake ones."""

import weakref
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshwright.data.batches.loader import Batch
from meshwright.parallel.parameters import gradient_of
from meshwright.runtime import private
from meshwright.step.engine import Engine
from meshwright.tools.plan.memory import Memory


class MemoryCounter(private.TorchDispatchMode):
    """Counts the storage of every operator's results. A kernel's own scratch space is not seen."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._sizes: dict[int, int] = {}
        self._freed: list[int] = []  # Other threads free tensors too, and appending is atomic.
        self._live = 0

    def __enter__(self) -> Self:
        self._resize = torch.UntypedStorage.resize_

        def counted_resize(storage: torch.UntypedStorage, size: int) -> Any:
            result = self._resize(storage, size)
            self._count(storage)
            return result

        # FSDP frees and gathers weights by resizing their storage. That is no operator, and has no hook.
        torch.UntypedStorage.resize_ = counted_resize  # type: ignore[method-assign, assignment]
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        torch.UntypedStorage.resize_ = self._resize  # type: ignore[method-assign]
        super().__exit__(*error)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes back as operators on the local tensors.
        if private.active_fake_mode() is not None:  # DTensor is working out the shape of a whole tensor.
            return op(*args, **kwargs or {})
        result = self.run(op, args, kwargs or {})
        for tensor in private.tensors_in(result):
            if not tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    @property
    def live(self) -> int:
        while self._freed:
            self._live -= self._sizes.pop(self._freed.pop())
        return self._live

    def _count(self, storage: torch.UntypedStorage) -> None:
        live, key = self.live, id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._freed.append, key).atexit = False
        self._live = live + storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self._live)


def track_step(engine: Engine, batch: Batch, counter: MemoryCounter) -> Memory:
    """The peak of one step. What is not a rank's own weights, gradients or state counts as activations."""
    weights = engine.model.weights
    weights.collect_gradients()  # Zeros: an update with them makes the state that every later step has.
    one = torch.ones((), device=engine.runtime.device)
    weights.download_gradients()
    on_host = bytes_of(
        s.local.grad for s in weights.trainable if s.on_device is not None and s.local.grad is not None
    )
    engine.optimizers.step(one, one.bool())
    weights.clear_gradients()
    counter.peak = counter.live
    totals = engine.compute_gradients(batch)
    gradients = bytes_of(map(gradient_of, weights.trainable))
    engine.update(totals)
    models = [engine.model, *(frozen.held for frozen in engine.passes.frozen.values())]
    parameters = [private.local_tensor(p) for m in models for s in m.stages.values() for p in s.parameters()]
    held = bytes_of([*parameters, *(shard.local for model in models for shard in model.shards)])
    state = bytes_of(value for _, _, value in engine.optimizers.state() if isinstance(value, torch.Tensor))
    rest = counter.peak - held - gradients - state - on_host
    # Under offload the host has the optimizer's state, and as many bytes of weights as of gradients.
    return Memory(held - on_host, gradients, 0 if on_host else state, rest)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """The bytes of these tensors' storage, with storage that they share counted once."""
    storages = {id(storage): storage for storage in (tensor.untyped_storage() for tensor in tensors)}
    return sum(storage.nbytes() for storage in storages.values())
