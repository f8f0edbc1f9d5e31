"""Evaluating and predicting. Both are collective calls, and see every sample once."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from meshwright.data.batches.datasets import Datasets
from meshwright.data.batches.loader import Batch, sequential_indices
from meshwright.errors import InputError
from meshwright.guards.failures import PeerRaised
from meshwright.observe.metrics import MetricSet
from meshwright.runtime.session import Runtime
from meshwright.step.engine import Engine, merged
from meshwright.step.sources import source_metrics, source_names, sums_by_source
from meshwright.step.totals import LossSums


def evaluate(engine: Engine, interrupts: Callable[[], bool] = lambda: False) -> dict[str, float] | None:
    """The loss and metrics of each held-out set.

    It returns None as soon as `interrupts` is true, which it asks before each batch. All ranks must agree.
    """
    runtime, values, of_sets = engine.runtime, dict[str, float](), []
    for name, dataset in engine.resolved.datasets.eval.items():
        metrics, sums = MetricSet(engine.task.metrics(), runtime.device), LossSums.zeros(runtime.device)
        batches, failure = _in_order(engine, engine.resolved.datasets, dataset), None
        parts = source_names(dataset.part_names) if engine.resolved.datasets.corpus else []
        by_source = torch.zeros(3, len(parts), dtype=torch.float64, device=runtime.device)
        while True:
            batch = None
            try:
                batch = None if failure else next(batches, None)
            except Exception as error:
                failure = error
            raise_together(failure, runtime)
            if batch is None:
                break
            if interrupts():
                return None
            outcome = engine.run(batch, engine.progress.step, "evaluate", metrics)
            sums, failure = sums + outcome.sums, outcome.failure
            if len(parts) > 1:
                sources = [dataset.locate(index)[0] for _, index in batch.indices.picks]
                by_source += sums_by_source(outcome, batch, sources, len(parts))
        of_sets.append(runtime.all_reduce(sums, "sum").cpu())
        found = metrics.compute(metrics.reduce(runtime.mesh.world.group).cpu())
        found = merged({"loss": LossSums(*of_sets[-1]).mean()}, found)
        if len(parts) > 1:
            found = merged(found, source_metrics(runtime.all_reduce(by_source, "sum").cpu(), parts))
        values |= {f"eval/{name}/{key}" if name else f"eval/{key}": value for key, value in found.items()}
    return {"eval/loss": LossSums(*torch.stack(of_sets).sum(0)).mean(), **values} if values else {}


def raise_together(failure: Exception | None, runtime: Runtime) -> None:
    """A collective call. If any rank has a `failure`, it raises that, and the others say whose it is."""
    if not runtime.on_any_rank(failure is not None):
        return
    told = runtime.all_gather_objects(failure and (isinstance(failure, InputError), str(failure)))
    rank, (is_input, text) = next((rank, entry) for rank, entry in enumerate(told) if entry)
    raise failure or (InputError(text) if is_input else PeerRaised(f"Rank {rank} failed: {text}"))


def predict(engine: Engine, datasets: Datasets) -> list[Any]:
    """The output for each sample of the first held-out set, in order, on every rank."""
    outputs, metrics = [], MetricSet(engine.task.metrics(), engine.runtime.device)
    for batch in _in_order(engine, datasets, next(iter(datasets.eval.values()))):
        mine = engine.run(batch, engine.progress.step, "predict", metrics).predictions
        by_place = dict(entry for entries in engine.runtime.all_gather_objects(mine) for entry in entries)
        outputs += [by_place[place] for place in range(len(by_place))]
    return outputs


def _in_order(engine: Engine, datasets: Datasets, dataset: Any) -> Iterator[Batch]:
    indices = sequential_indices(len(dataset), engine.config.train.global_batch_size)
    return engine.loader(datasets, [dataset]).batches(indices)
