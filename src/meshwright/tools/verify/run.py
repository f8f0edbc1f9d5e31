"""Running a job in its layout and in one process, both in float32, to see whether they are the same run.

float32 skips the kernels that an accelerator trains with, so the job's first step then runs once more as it
is, with its own dtypes, compiling and float8, and is compared with the same reference.

The one process records its initial weights and first gradients on disk. Every rank of the layout then
compares every copy that it holds, so a replica that went wrong cannot hide behind a right one.
"""

import hashlib
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from meshwright.checkpoint.store import open_checkpoint
from meshwright.checkpoint.writing import write_checkpoint
from meshwright.config import Config, DistributedConfig
from meshwright.data.batches.loader import Batch
from meshwright.errors import InputError
from meshwright.job.fill import fill_model
from meshwright.job.resolve import resolve
from meshwright.launch.local import launch
from meshwright.parallel.parameters import gradient_of
from meshwright.runtime.device import compute_dtype, device_count, device_type, is_accelerator
from meshwright.runtime.private import tensors_in
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Shard
from meshwright.step.engine import Engine
from meshwright.tools.verify.verdict import (
    Arithmetic,
    Difference,
    KernelVerdict,
    Trace,
    Verdict,
    judge,
    judge_kernels,
)
from meshwright.train.trainer import Trainer

SEEDS_TO_TRY = 3


def verify(config: Config, nproc: int, steps: int = 3) -> Verdict:
    """Judge the job. A routing choice that flips in the first step proves nothing, so try the next seed."""
    exact = prepare(config, nproc)
    for attempt in range(1, SEEDS_TO_TRY + 1):
        with tempfile.TemporaryDirectory(prefix="meshwright-verify-") as scratch:
            seeded = exact.replace(train={"seed": config.train.seed + attempt - 1})
            reference = record_reference(seeded, Path(scratch), steps)
            verdict = compare(seeded, nproc, reference)
            if verdict.flip is None or verdict.flip.step > 1 or verdict.passed or attempt == SEEDS_TO_TRY:
                kernels = compare_kernels(config, seeded, nproc, reference)
                break
    return replace(verdict, seeds_tried=attempt, kernels=kernels)


def prepare(config: Config, nproc: int) -> Config:
    """The job as it is verified: in float32, and on the CPU if the machine has too few devices."""
    kind = device_type("auto")
    count = device_count(kind) if config.distributed.device in ("auto", kind) else None
    layout = {"param_dtype": "float32", "reduce_dtype": "float32"}
    if count is None or count < nproc:
        layout |= {"device": "cpu", "backend": "auto"}
    config = config.replace(
        distributed=layout, train={"compile": config.train.compile is True, "float8": None}
    )
    resolved = resolve(config, nproc, progress=True)
    if not resolved.datasets.sources:
        raise InputError("There is nothing to train on: give data.train.")
    return resolved.config


@dataclass(frozen=True)
class ReferenceRun:
    folder: Path
    trace: Trace


def record_reference(config: Config, folder: Path, steps: int) -> ReferenceRun:
    """Run the job in the plainest way: in one process, with nothing recomputed or compiled."""
    alone = DistributedConfig(device=config.distributed.device, param_dtype="float32")
    plain = config.replace(train={"recompute": "none", "compile": False}).model_copy(
        update={"distributed": alone}
    )
    return ReferenceRun(folder, trace_job(plain, folder, steps, is_reference=True))


def compare(config: Config, nproc: int, reference: ReferenceRun) -> Verdict:
    trace = _trace_on_ranks(config, nproc, reference.folder, len(reference.trace.losses))
    return judge(config.distributed.resolve(nproc).describe(), reference.trace, trace)


def compare_kernels(given: Config, exact: Config, nproc: int, reference: ReferenceRun) -> list[KernelVerdict]:
    """Judge the first step with the dtypes and kernels of the `given` job, if `exact` ran with others."""
    layout, kind = given.distributed, device_type("auto")
    device = torch.device(kind if layout.device in ("auto", kind) else "cpu")
    compared = Arithmetic(compiled=exact.train.compile is True)
    is_elsewhere = device.type != device_type(exact.distributed.device)
    if is_elsewhere:  # The layout ran on the CPU for lack of devices. One is enough to run the kernels.
        exact, nproc = exact.model_copy(update={"distributed": DistributedConfig(device=device.type)}), 1
    real = Arithmetic(
        str(compute_dtype(layout.param_dtype, device)).removeprefix("torch."),
        reduce_dtype=layout.reduce_dtype if nproc > 1 else "float32",
        compiled=is_accelerator(device) if given.train.compile == "auto" else given.train.compile,
        float8=given.train.float8,
    )
    place, verdicts = f"{exact.distributed.resolve(nproc).describe()} on {device.type}", []
    # float8 rounds so coarsely that it would hide a fault of the other kernels, so they also run without it.
    for arithmetic in dict.fromkeys([replace(real, float8=None), real]):
        if arithmetic != compared or is_elsewhere:
            config = exact.replace(
                distributed={"param_dtype": arithmetic.dtype, "reduce_dtype": arithmetic.reduce_dtype},
                train={"compile": given.train.compile, "float8": arithmetic.float8},
            )
            trace = _trace_on_ranks(config, nproc, reference.folder, steps=1)
            verdicts.append(judge_kernels(place, arithmetic, reference.trace, trace))
    return verdicts


def _trace_on_ranks(config: Config, nproc: int, folder: Path, steps: int) -> Trace:
    arguments, device = (config, folder, steps, False), device_type(config.distributed.device)
    return trace_job(*arguments) if nproc == 1 else launch(trace_job, nproc, *arguments, device=device)[0]


class _VerifiedTrainer(Trainer):
    """The trainer that the job's callbacks are shown. `trace_job` takes the steps in place of `fit`."""

    def start(self) -> Engine:
        """Build the model without dropout, give it its initial weights, and call `Callback.on_start`."""
        self._engine = engine = Engine(self._resolved.without_dropout(), self.runtime)
        fill_model(engine.model, self.config.train.seed, self.runtime, live_adapters=True)
        engine.passes.fill()
        self._notify("on_start")
        return engine


def trace_job(config: Config, folder: Path, steps: int, is_reference: bool) -> Trace:
    """On every rank: run the job, and write the reference to `folder` or compare with the one there."""
    run_dir = folder / "run"  # What a callback writes must not land in the job's real folder.
    run_dir.mkdir(exist_ok=True)
    with _VerifiedTrainer(config.replace(run={"dir": str(run_dir)})) as trainer:
        engine, trace = trainer.start(), Trace()
        resolved, runtime, model = engine.resolved, engine.runtime, engine.model

        def check(name: str, shards: Sequence[Shard]) -> dict[str, Difference]:
            if is_reference:
                write_checkpoint(folder / name, shards, {}, runtime)
                return {}
            return _differences(folder / name, shards, list(model.shapes), runtime)

        trace.has_experts = any("expert" in name for name in model.shapes)
        trace.vectors = {name for name, shape in model.shapes.items() if len(shape) < 2}
        trace.weights = check("weights", model.all_shards())
        for batch in engine.batches(min(steps, resolved.total_steps)):
            queued = engine.compute_gradients(batch)
            if not trace.losses:
                scaled = [replace(s, local=gradient_of(s) * queued.scale) for s in model.weights.trainable]
                trace.gradients = check("gradients", scaled)
            engine.update(queued)
            engine.finish_step(batch, totals := queued.on_host)
            trace.batches.append(_digests(engine, batch))
            trace.losses.append(totals.loss + (totals.aux_loss or 0))
            trace.norms.append(totals.grad_norm)
            load = resolved.language.expert_load if resolved.language else None
            trace.loads.append([] if load is None else load.tolist())
        return trace


def _differences(
    folder: Path, shards: Sequence[Shard], order: list[str], runtime: Runtime
) -> dict[str, Difference]:
    reference, mine = open_checkpoint(folder), []
    for shard in shards:
        expected = reference.read(shard.name, shard.box).double()
        squares = ((shard.local.cpu().double() - expected).square().sum(), expected.square().sum())
        mine.append((shard.name, shard.owner, *(s.nan_to_num(math.inf, math.inf).item() for s in squares)))
    # Squared norms by name. Owners' parts add up to one whole tensor; of the other copies the worst counts.
    names = [name for name in (*order, *reference.tensors) if name in reference.tensors]
    errors, sizes, worst_copy = (dict.fromkeys(names, 0.0) for _ in range(3))
    for name, owner, error, size in (entry for rank in runtime.all_gather_objects(mine) for entry in rank):
        if owner:
            errors[name] += error
            sizes[name] += size
        else:
            worst_copy[name] = max(worst_copy[name], error)
    return {n: Difference(math.sqrt(max(errors[n], worst_copy[n])), math.sqrt(sizes[n])) for n in errors}


def _digests(engine: Engine, batch: Batch) -> set[tuple[int, str]]:
    """Each place in the global batch, with a digest of the sample that any rank has there.

    A user's collate may pad to the longest sample of a rank, so there the sample's index stands for it.
    """
    mine = set()
    for micro_batch in batch.micro_batches:
        for row, place in enumerate(micro_batch.places, micro_batch.rows.start):
            digest = hashlib.sha256(repr(batch.indices.picks[place]).encode())
            for tensor in tensors_in(batch.data) if engine.resolved.datasets.corpus else ():
                digest.update(tensor[row].numpy().tobytes())
            mine.add((place, digest.hexdigest()))
    return {entry for rank in engine.runtime.all_gather_objects(mine) for entry in rank}
