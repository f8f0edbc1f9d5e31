"""One rank's real step on fake tensors, among peers that do not exist. It needs no memory and no weights."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from meshwright.config import Config
from meshwright.config.hardware import Hardware
from meshwright.data.batches.datasets import Data
from meshwright.errors import InputError
from meshwright.job import build
from meshwright.job.code import Code
from meshwright.job.resolve import Resolved, resolve
from meshwright.kernels.attention import cpu_attention
from meshwright.kernels.choose import Kernels
from meshwright.models.provider import Stage
from meshwright.models.spec.architecture import Unsupported
from meshwright.models.spec.layout import check_layout
from meshwright.parallel.pipeline import Pipeline, Shapes
from meshwright.runtime import private
from meshwright.runtime.session import Runtime, start_runtime
from meshwright.step.engine import Engine
from meshwright.tools.outline import without_source
from meshwright.tools.plan.memory import Memory, fullest_rank
from meshwright.tools.plan.search import Row, choice_of
from meshwright.tools.plan.show import record_of
from meshwright.tools.plan.speed import step_time
from meshwright.tools.plan.tracking import MemoryCounter, track_step
from meshwright.tools.plan.workload import read_workload

aten = torch.ops.aten
_LARGEST_REAL = 1 << 22  # Elements of an integer tensor that gets real storage.


def trace_fullest(config: Config, gpus: int, hardware: Hardware) -> tuple[int, Memory, dict[str, Any]]:
    """The fullest rank, its traced peak, and the estimates if the model has any."""
    choice = choice_of(config, gpus)
    stride, ranks, estimates = gpus // choice.layout.pp, range(choice.layout.pp), {}
    with suppress(Unsupported):
        work = read_workload(config, hardware)
        check_layout(work.arch, choice.layout)
        fullest, memory = fullest_rank(replace(work, compiled=False, fused_norms=False), choice)
        estimates = record_of(work, Row(choice, memory, step_time(work, choice)), ())
        estimates["estimated_memory_bytes"] = estimates["memory_bytes"]
        del estimates["overrides"]
        ranks = range(fullest, fullest + 1)
    peaks = {rank * stride: trace_memory(config, gpus, hardware, rank) for rank in ranks}
    rank = max(peaks, key=lambda rank: peaks[rank].total)
    return rank, peaks[rank], estimates


def trace_memory(config: Config, gpus: int, hardware: Hardware, pipeline_rank: int = 0) -> Memory:
    """The peak of the first rank that holds this part of the pipeline, uncompiled."""
    layout, batches = choice_of(config, gpus)[:2]
    dtype = "bfloat16" if layout.param_dtype == "auto" and hardware.accelerator else layout.param_dtype
    # After two rounds a step is steady. Later micro-batches add only a pipeline's receive buffers.
    piles_up = layout.pp > 1 and layout.pp_schedule == "gpipe"
    count = batches.count if piles_up else min(batches.count, 2 * layout.pp)
    size, shapes = layout.dp * batches.rows * count, dict[int, Shapes]()
    config = config.replace(
        distributed={"device": "cpu", "backend": "auto", "param_dtype": dtype},
        train={"compile": False, "float8": None, "global_batch_size": size, "micro_batch_size": batches.rows},
    )
    resolved = with_made_up_data(config, gpus)
    if hardware.accelerator:  # Its chunks of the loss are larger than the CPU's.
        resolved = resolved.with_model_options(kernels=Kernels(attention=cpu_attention))
    with ExitStack() as stack:
        runtime = stack.enter_context(_alone_among(config, pipeline_rank * gpus // layout.pp, gpus))
        counter = stack.enter_context(_Faker())
        engine = Engine(resolved, runtime)
        stack.enter_context(
            mock.patch.object(Pipeline, "forward", lambda _, run, __: _probe(engine, run, counter, shapes))
        )
        try:
            memory = track_step(engine, next(engine.batches(1)), counter)
        except private.fake_tensor.DynamicOutputShapeException as error:
            raise InputError(
                f"--trace cannot follow {error.func}: the shape of its result depends on values, and fake "
                "tensors have none."
            ) from None
    # A stage receives its input, and the gradient of its output.
    received = [
        entry for stage in engine.model.stages for cut in (stage, stage + 1) for entry in shapes.get(cut, ())
    ]
    buffers = (batches.count - count) * sum(shape.numel() * dtype.itemsize for shape, dtype in received)
    return memory._replace(activations=memory.activations + buffers)


def with_made_up_data(config: Config, gpus: int) -> Resolved:
    """The job without its files: one step of full sequences, each one document. Your own data stays."""
    config = config.replace(train={"steps": 1, "epochs": None, "tokens": None})
    if config.code.model is None:
        config = without_source(config)
    if config.code.data is not None:
        return resolve(config, gpus, fetch=False)
    config = config.model_copy(update={"data": type(config.data)(seq_len=config.data.seq_len)})
    length, vocabulary = config.data.seq_len, config.model.config.get("vocab_size", 2)
    rows = [
        {"input_ids": ids, "position_ids": np.arange(length), "attention_mask": np.ones_like(ids)}
        | {"targets": np.roll(ids, -1)}
        for ids in np.random.default_rng(0).integers(vocabulary, size=(16, length))
    ]
    return resolve(config, gpus, Code(data=Data(rows)), fetch=False)


@contextmanager
def _alone_among(config: Config, rank: int, gpus: int) -> Iterator[Runtime]:
    """A runtime whose peers say whatever this rank says, and hold none of its stages."""

    def echo(runtime: Runtime, value: Any, group: Any = None) -> list[Any]:
        return [value] * (1 if group == "pp" else runtime.mesh[getattr(group, "name", group) or "world"].size)

    with ExitStack() as stack:
        if gpus > 1:
            private.init_fake_process_group(rank, gpus)
            stack.callback(dist.destroy_process_group)
        stack.enter_context(mock.patch.object(Runtime, "all_gather_objects", echo))
        stack.enter_context(mock.patch.object(build, "_check_stages"))
        yield stack.enter_context(start_runtime(config))


def _probe(
    engine: Engine, run: Callable[..., Any], counter: MemoryCounter, shapes: dict[int, Shapes]
) -> dict[int, Shapes]:
    """Fill in the shapes between stages. No peer sends any, so earlier stages are built here in turn."""
    stages, count = engine.model.stages, engine.runtime.layout.stage_count
    mine, carried = set(stages), tuple[Tensor, ...]()
    for index in range(min(max(mine) + 1, count - 1)):
        if index not in mine:
            stages[index] = build._build_stage(Stage(index, count), engine.resolved, engine.runtime, False)
        with torch.no_grad():
            carried = tuple(private.tensors_in(run(index, 0, carried)))
        shapes[index + 1] = [(tensor.shape, tensor.dtype) for tensor in carried]
        if index not in mine:
            del stages[index]
    del carried
    gc.collect()
    counter.peak = counter.live
    return shapes


class _Faker(MemoryCounter):
    """New floating-point tensors are fake, and so is all that comes of them. Indices and data stay real."""

    def __init__(self) -> None:
        super().__init__()
        self._fake = private.fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.__name__.startswith("all_to_all_single") and not _is_fake(args[0]):
            return args[0].clone()  # Peers route as this rank does.
        if op.namespace == "c10d":
            if op is torch.ops.c10d.recv_.default and not _is_fake(args[0][0]):
                args[0][0].fill_(1)  # Stages vote on whether their shapes are known.
            return op(*args, **kwargs)
        source = args[0] if args and isinstance(args[0], Tensor) else None
        if op is aten._local_scalar_dense.default and _is_fake(source):
            return torch.ones((), dtype=args[0].dtype).item()
        if op is aten.topk.default and _is_fake(source) and args[0].ndim == 2:  # Balanced routing.
            values = op(*args, **kwargs)[0]
            return values, torch.arange(values.numel()).view(values.shape) % args[0].shape[1]
        if not _allocates(op, source, args, kwargs):
            return op(*args, **kwargs)
        with self._fake:
            fake = op(*args, **kwargs)
        is_real = isinstance(fake, Tensor) and not fake.is_floating_point() and fake.numel() <= _LARGEST_REAL
        return op(*args, **kwargs) if is_real else fake


def _allocates(op: Any, source: Tensor | None, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the operator makes a tensor on the CPU out of nothing."""
    if str(kwargs.get("device")) != "cpu" or op.namespace != "aten":
        return False
    return not private.tensors_in(args) if source is None else source.is_meta


def _is_fake(tensor: Tensor | None) -> bool:
    return isinstance(tensor, private.fake_tensor.FakeTensor)
