"""Checking the promise: a job in its layout against the same job in one process, in float32.

The one process records its initial weights and first gradients on disk. Every rank of the layout then
compares every copy that it holds, so a replica that went wrong cannot hide behind a right one.
"""

import hashlib
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from meshwright.checkpoint.store import open_checkpoint, write_checkpoint
from meshwright.config import Config, DistributedConfig
from meshwright.data.loader import Batch
from meshwright.errors import InputError
from meshwright.launch.local import launch
from meshwright.parallel.weights import gradient_of
from meshwright.runtime.device import device_count, device_type
from meshwright.runtime.private import tensors_in
from meshwright.runtime.session import Runtime, start_runtime
from meshwright.runtime.shards import Shard
from meshwright.tools.verdict import Difference, Trace, Verdict, judge
from meshwright.train.assemble import fill_model
from meshwright.train.job import Job
from meshwright.train.resolve import resolve

SEEDS_TO_TRY = 3


def verify(config: Config, nproc: int, steps: int = 3) -> Verdict:
    """If a router's choice flips in the first step, its gradients prove nothing: try the next seed."""
    config = prepare(config, nproc)
    for attempt in range(SEEDS_TO_TRY):
        with tempfile.TemporaryDirectory(prefix="meshwright-verify-") as scratch:
            seeded = config.replace(train={"seed": config.train.seed + attempt})
            verdict = compare(seeded, nproc, record_reference(seeded, Path(scratch), steps))
        if verdict.flip is None or verdict.flip.step > 1 or verdict.passed:
            break
    return replace(verdict, seeds_tried=attempt + 1)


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
class Reference:
    folder: Path
    trace: Trace


def record_reference(config: Config, folder: Path, steps: int) -> Reference:
    """The plainest way to run the job: one process, nothing recomputed, nothing compiled."""
    alone = DistributedConfig(device=config.distributed.device, param_dtype="float32")
    plain = config.replace(train={"recompute": "none", "compile": False}).model_copy(
        update={"distributed": alone}
    )
    return Reference(folder, trace_job(plain, folder, steps, is_reference=True))


def compare(config: Config, nproc: int, reference: Reference) -> Verdict:
    arguments = config, reference.folder, len(reference.trace.losses), False
    device = device_type(config.distributed.device)
    trace = trace_job(*arguments) if nproc == 1 else launch(trace_job, nproc, *arguments, device=device)[0]
    return judge(config.distributed.resolve(nproc).describe(), reference.trace, trace)


def trace_job(config: Config, folder: Path, steps: int, is_reference: bool) -> Trace:
    """On every rank: run the job, and write the reference to `folder` or compare with the one there."""
    with start_runtime(config) as runtime:
        resolved = resolve(config, runtime.world_size)
        if without_dropout := getattr(resolved.provider, "without_dropout", None):
            resolved = replace(resolved, provider=without_dropout())
        job, trace = Job(resolved, runtime), Trace()
        for module in (module for stage in job.model.stages.values() for module in stage.modules()):
            _turn_off_dropout(module)
        fill_model(job.model, config.train.seed, runtime, live_adapters=True)

        def check(name: str, shards: Sequence[Shard]) -> dict[str, Difference]:
            if is_reference:
                write_checkpoint(folder / name, shards, {}, runtime)
            return (
                {} if is_reference else _differences(folder / name, shards, list(job.model.shapes), runtime)
            )

        trace.weights = check("weights", job.model.shards)
        for batch in job.batches(min(steps, resolved.total_steps)):
            totals = job.compute_gradients(batch)
            if not trace.losses:
                scaled = [
                    replace(s, local=gradient_of(s) * totals.scale) for s in job.model.weights.trainable
                ]
                trace.gradients = check("gradients", scaled)
            job.update(batch, totals)
            trace.batches.append(_digests(job, batch))
            trace.losses.append(totals.loss + (totals.aux_loss or 0))
            trace.norms.append(totals.grad_norm)
            load = getattr(resolved.provider, "last_load", None)
            trace.loads.append([] if load is None else load.tolist())
        return trace


def _turn_off_dropout(module: nn.Module) -> None:
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        module.dropout = 0.0
    elif "Dropout" in type(module).__name__ and hasattr(module, "p"):
        module.p = 0.0  # type: ignore[assignment]


def _differences(
    folder: Path, shards: Sequence[Shard], order: list[str], runtime: Runtime
) -> dict[str, Difference]:
    reference, mine = open_checkpoint(folder), []
    for shard in shards:
        expected = reference.read(shard.name, shard.box).double()
        squares = ((shard.local.cpu().double() - expected).square().sum(), expected.square().sum())
        mine.append((shard.name, shard.owner, *(s.nan_to_num(math.inf, math.inf).item() for s in squares)))
    # By name: the owners' error, the owners' size, and the error of the worst other copy.
    totals = {name: [0.0, 0.0, 0.0] for name in (*order, *reference.tensors) if name in reference.tensors}
    for name, owner, error, size in (entry for rank in runtime.all_gather_objects(mine) for entry in rank):
        total = totals[name]
        total[:] = (
            (total[0] + error, total[1] + size, total[2]) if owner else (*total[:2], max(total[2], error))
        )
    return {
        name: Difference(math.sqrt(max(error, copy)), math.sqrt(size))
        for name, (error, size, copy) in totals.items()
    }


def _digests(job: Job, batch: Batch) -> set[tuple[int, str]]:
    """Each place in the global batch, with a digest of the sample that any rank has there.

    A user's collate may pad to the longest sample of a rank, so there the sample's index stands for it.
    """
    mine = set()
    for micro_batch in batch.micro_batches:
        for row, place in enumerate(micro_batch.places, micro_batch.rows.start):
            digest = hashlib.sha256(repr(batch.draw.picks[place]).encode())
            for tensor in tensors_in(batch.data) if job.resolved.datasets.corpus else ():
                digest.update(tensor[row].numpy().tobytes())
            mine.add((place, digest.hexdigest()))
    return {entry for rank in job.runtime.all_gather_objects(mine) for entry in rank}
