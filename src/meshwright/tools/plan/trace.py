"""One rank's real step on fake tensors, among peers that do not exist. It needs no memory and no weights."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from meshwright.config import Config
from meshwright.config.hardware import Hardware
from meshwright.data.batches.datasets import Data
from meshwright.errors import InputError
from meshwright.job.build import Model
from meshwright.job.code import Code
from meshwright.job.resolve import Resolved, resolve, task_of
from meshwright.kernels.attention import cpu_attention
from meshwright.kernels.choose import Kernels
from meshwright.models.provider import Stage
from meshwright.models.spec.architecture import Unsupported
from meshwright.parallel.pipeline import Pipeline, Run, Shapes
from meshwright.runtime import private
from meshwright.runtime.session import Over, Runtime, start_runtime
from meshwright.step.engine import Engine
from meshwright.step.executor import real_pipeline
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
    """Return the fullest rank, its traced peak, and the estimates, which a user's own model lacks."""
    choice = choice_of(config, gpus)
    stride, ranks, estimates = gpus // choice.layout.pp, range(choice.layout.pp), {}
    with suppress(Unsupported):
        work = read_workload(config, hardware)
        work.check(choice.layout)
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
    if hardware.accelerator:  # An accelerator's chunks of the loss are larger than the CPU's.
        resolved = resolved.with_model_options(kernels=Kernels(attention=cpu_attention))
    rank = pipeline_rank * gpus // layout.pp
    with _alone_among(config, rank, gpus) as runtime, _FakingCounter() as counter:
        lone = partial(_LonePipeline, counter=counter, shapes=shapes)
        engine = Engine(resolved, runtime, lone if layout.pp > 1 else real_pipeline)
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
    """Resolve the job for one step of random full sequences, each one document. `code.data` is kept."""
    config = config.replace(train={"steps": 1, "epochs": None, "tokens": None})
    if config.code.model is None:
        config = without_source(config)
    if config.code.data is not None:
        return resolve(config, gpus, fetch=False)
    config = config.model_copy(update={"data": type(config.data)(seq_len=config.data.seq_len)}).replace()
    length, vocabulary = config.data.seq_len, config.model.config.get("vocab_size", 2)
    kind, rows = task_of(config).traits.rows, []
    shape = (2, length) if kind == "pairs" else (length,)
    for ids in np.random.default_rng(0).integers(vocabulary, size=(16, *shape)):
        row = {"input_ids": ids, "attention_mask": np.ones_like(ids), "targets": np.roll(ids, -1)}
        if kind == "labelled":
            row |= {f"next_{key}": values for key, values in row.items()} | {"label": np.array(True)}
        rows.append(row | {"position_ids": np.arange(length)} if kind == "documents" else row)
    return resolve(config, gpus, Code(data=Data(rows)), fetch=False)


class _LoneRuntime(Runtime):
    """A runtime whose peers say whatever this rank says, and hold none of its stages."""

    def all_gather_objects(self, value: Any, group: Over = None) -> list[Any]:
        return [value] if group == "pp" else [value] * self._axis(group).size


@contextmanager
def _alone_among(config: Config, rank: int, gpus: int) -> Iterator[Runtime]:
    with ExitStack() as stack:
        if gpus > 1:
            private.init_fake_process_group(rank, gpus)
            stack.callback(dist.destroy_process_group)
        yield _LoneRuntime(**vars(stack.enter_context(start_runtime(config))))


class _LonePipeline(Pipeline):
    """A pipeline to which no peer sends anything. It notes the shapes between stages in `shapes`."""

    def __init__(self, model: Model, *args: Any, counter: MemoryCounter, shapes: dict[int, Shapes]):
        super().__init__(model.stages, *args)
        self._model, self._counter, self._shapes = model, counter, shapes

    def forward(self, run: Run, count: int) -> dict[int, Shapes]:
        before = self._counter.peak
        for micro_batch in range(count):
            self._forward_from_the_start(run, micro_batch)
        gc.collect()
        self._counter.peak = max(before, self._counter.live)  # Other ranks' stages do not count.
        return self._shapes

    @torch.no_grad()
    def _forward_from_the_start(self, run: Run, micro_batch: int) -> None:
        """Each earlier stage of another rank is built here, run, and dropped again."""
        stages, count = self._model.stages, self._layout.stage_count
        mine, carried = set(stages), tuple[Tensor, ...]()
        for index in range(max(mine) + 1):
            if index not in mine:
                stages[index] = self._model.build_stage(Stage(index, count))
            carried = tuple(private.tensors_in(run(index, micro_batch, carried)))
            if index + 1 < count:
                self._shapes[index + 1] = [(tensor.shape, tensor.dtype) for tensor in carried]
            if index not in mine:
                del stages[index]


class _FakingCounter(MemoryCounter):
    """It makes new floating-point tensors fake, and so all that comes of them. Indices stay real."""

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
        if op is aten.isnan.default and _is_fake(source):  # Or a frozen model would count as uninitialised.
            return torch.zeros((), dtype=torch.bool).expand(args[0].shape)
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
