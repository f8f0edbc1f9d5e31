"""Taking the steps again, and judging them by what the run logged."""

import math
from dataclasses import dataclass, replace
from typing import Any

from meshwright.checkpoint.store import find_checkpoint, open_checkpoint
from meshwright.data.batches.loader import Batch
from meshwright.errors import InputError
from meshwright.job.frozen import reference_origin
from meshwright.job.identity import identity, recorded_identity
from meshwright.job.resolve import Resolved, resolve
from meshwright.observe.console import logging_to
from meshwright.optim.norm import sum_of_squares
from meshwright.parallel.parameters import gradient_of
from meshwright.runtime.session import start_runtime
from meshwright.step.engine import Engine
from meshwright.step.state import Start, restore
from meshwright.step.totals import Totals
from meshwright.tools.replay.job import Replay, require_same, require_same_order
from meshwright.tools.replay.rows import Detail, Row, picks_of, rows_of
from meshwright.train.resume import branch_start

TOLERANCES = {"float32": (1e-4, 1e-3), "bfloat16": (5e-3, 5e-2), "float8": (2e-2, 2e-1)}
"""By how much rounding may move the loss and the gradient norm of the first step after a checkpoint."""
DRIFT = 0.05
"""Each further step adds this share to both."""


@dataclass(frozen=True)
class Comparison:
    step: int
    name: str
    logged: float
    replayed: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        if not math.isfinite(self.logged):
            return not math.isfinite(self.replayed)
        return math.isclose(self.logged, self.replayed, rel_tol=self.tolerance, abs_tol=1e-7)


@dataclass(frozen=True)
class Findings:
    layout: str
    comparisons: list[Comparison]
    """Those of every step that was taken again."""
    rows: list[Row]
    gradients: list[tuple[str, float]]
    """Each weight's gradient norm, with the largest first."""
    has_dropout: bool


def list_rows(replay: Replay) -> list[Row]:
    resolved = resolve(replay.config, 1, progress=True, fetch=False)
    if replay.witness:
        order = {"train.seed": resolved.config.train.seed, "data.shuffle": resolved.config.data.shuffle}
        require_same(open_checkpoint(replay.witness).run.identity, resolved.datasets.identity | order, replay)
    return rows_of(resolved, picks_of(replay, resolved), {})


def replay_step(replay: Replay) -> Findings:
    """Every rank calls this."""
    with start_runtime(replay.config) as runtime, logging_to(None, 1):
        with runtime.raise_on_all_ranks():
            resolved = resolve(replay.config, runtime.world_size).with_token_losses()
        now = identity(resolved, runtime.dtype, reference_origin(resolved, runtime))
        recorded = now | replay.arithmetic
        if replay.witness:
            witness = find_checkpoint(replay.witness, runtime, checksums=False)
            recorded = recorded_identity(witness, now, resolved.config, runtime.device)
            require_same(recorded, now, replay)
        engine = Engine(_as_logged(resolved, replay), runtime)
        if replay.before:
            restore(engine, Start(find_checkpoint(replay.before, runtime), resumed=True, optimizer=True))
        else:
            restore(engine, branch_start(resolved.config, runtime))
        if (first := engine.progress.step) + 1 not in replay.logged:
            raise InputError(f"There is no checkpoint left from which step {replay.step} can be reached.")
        require_same_order(engine.progress, resolved, replay)
        engine.progress.course.passed = []
        arithmetic = max((_arithmetic(job) for job in (recorded, now)), key=list(TOLERANCES).index)
        comparisons = []
        for batch in engine.batches(replay.step):
            queued, step = engine.compute_gradients(batch), engine.progress.step + 1
            if step == replay.step:
                gradients = _gradients(engine, float(queued.scale))
                rows = rows_of(resolved, batch.indices.picks, _details(engine, batch))
            engine.update(queued)
            engine.finish_step(batch, queued.on_host)
            slack = 1 + DRIFT * (step - first - 1)
            comparisons += _compare(
                replay.logged[step], queued.on_host, [t * slack for t in TOLERANCES[arithmetic]]
            )
        has_dropout = any("drop" in key and value for key, value in recorded.items())
        return Findings(runtime.layout.describe(), comparisons, rows, gradients, has_dropout)


def _as_logged(resolved: Resolved, replay: Replay) -> Resolved:
    """The replay passes over the steps that the run did, and decides nothing itself."""
    skipped = [step for step, line in replay.logged.items() if line.get("skipped")]
    train = {"skip_steps": skipped, "skip_spikes": None, "rollback": 0}
    return replace(resolved, config=resolved.config.replace(train=train))


def _arithmetic(job: dict[str, Any]) -> str:
    is_exact = job.get("distributed.param_dtype") == job.get("distributed.reduce_dtype") == "float32"
    return "float8" if job.get("train.float8") else "float32" if is_exact else "bfloat16"


def _compare(line: dict[str, Any], totals: Totals, tolerances: list[float]) -> list[Comparison]:
    pairs = {"loss": (line["loss"], totals.loss), "gradient norm": (line["grad_norm"], totals.grad_norm)}
    return [
        Comparison(line["step"], name, math.nan if logged is None else logged, replayed, tolerance)
        for (name, (logged, replayed)), tolerance in zip(pairs.items(), tolerances, strict=True)
    ]


def _gradients(engine: Engine, scale: float) -> list[tuple[str, float]]:
    owned, squares = [s for s in engine.model.weights.trainable if s.owner], dict[str, float]()
    mine = [(s.name, float(sum_of_squares([gradient_of(s)], engine.runtime.device))) for s in owned]
    for name, value in (entry for rank in engine.runtime.all_gather_objects(mine) for entry in rank):
        squares[name] = squares.get(name, 0) + value
    norms = [(name, math.sqrt(value) * scale) for name, value in squares.items()]
    return sorted(norms, key=lambda entry: -math.inf if math.isnan(entry[1]) else -entry[1])


def _details(engine: Engine, batch: Batch) -> dict[int, Detail]:
    mine = {
        place: (values[row].float().cpu().numpy(), weights[row].float().cpu().numpy())
        for part, values, weights in engine.details
        for row, place in enumerate(part.places)
    }
    return {
        place: detail for rank in engine.runtime.all_gather_objects(mine) for place, detail in rank.items()
    }
