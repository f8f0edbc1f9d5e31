"""Pipeline parallel on `torch.distributed.pipelining`.

Only activations travel. Every pipeline rank reads the same micro-batches, so labels, masks and task state
are already where they are needed, and a stage is told just the micro-batch's index.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.profiler import record_function

from meshwright.errors import InputError
from meshwright.parallel.fsdp import prepare_backward, reshard
from meshwright.runtime.private import greet_only_other_ranks, is_view
from meshwright.runtime.session import Runtime

Run = Callable[[int, int, tuple[Tensor, ...]], Any]
"""Given a stage, a micro-batch and what the stage before returned, runs that stage."""
Shapes = list[tuple[torch.Size, torch.dtype]]

_SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved_1f1b": pipelining.ScheduleInterleaved1F1B,
    "interleaved_zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
    "zbv": pipelining.ScheduleZBVZeroBubble,
}
# In two parts, torch 2.11's backward frees a custom Function's node between them, and adds up the gradients
# of a node's different outputs.
_CAN_SPLIT_BACKWARD = torch.__version__ >= "2.13"


class _TorchStage(pipelining.PipelineStage):
    """It calls a `Run` instead of its module. torch still needs the module, to drive its FSDP units."""

    run: Run
    shapes: Shapes

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self.micro_batch = fwd_chunk_id
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def forward_maybe_with_nosync(self, *received: Tensor) -> Any:
        output = self.run(self.stage_index, self.micro_batch, () if self.is_first else received)
        tensors = _as_tuple(output, self.stage_index)
        if not self.is_last and _shapes(tensors) != self.shapes:
            raise InputError(
                f"Stage {self.stage_index} returned {_shapes(tensors)} after {self.shapes}; "
                "micro-batches of one shape must give activations of one shape."
            )
        return tuple(map(_sendable, tensors))


def _sendable(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() and not tensor.requires_grad:
        # After a wholly frozen stage, zero-bubble schedules give the next one no gradients without this.
        tensor = tensor.detach().requires_grad_()
    # They also detach outputs in place, which fails on a view and would cut off an input passed through.
    is_own = tensor.grad_fn is not None and not is_view(tensor) and tensor.is_contiguous()
    return tensor if is_own else tensor.clone(memory_format=torch.contiguous_format)


def _as_tuple(output: Any, stage: int) -> tuple[Tensor, ...]:
    tensors = tuple(output) if isinstance(output, tuple | list) else (output,)
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise InputError(
            f"Stage {stage} must return a tensor or a tuple of tensors, not {type(output).__name__}."
        )
    return tensors


def _shapes(tensors: tuple[Tensor, ...]) -> Shapes:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


class Pipeline:
    """It runs this rank's stages, which are keyed by their index. A pipeline may have just one stage."""

    def __init__(self, stages: Mapping[int, nn.Module], runtime: Runtime, split_backward: bool) -> None:
        """Without `split_backward`, zero-bubble schedules compute weight gradients with the input's."""
        self._modules, self._runtime = stages, runtime
        self._split_backward = split_backward and _CAN_SPLIT_BACKWARD
        self._layout, self._group = runtime.layout, runtime.mesh.pp.group
        self._schedules: dict[Hashable, tuple[Any, list[_TorchStage]]] = {}

    def train(self, run: Run, probe: Run, count: int, shapes: Callable[[], Hashable]) -> None:
        """Forward and backward for `count` micro-batches. On the last stage `run` returns a scalar loss.

        `probe` runs once for each new value of `shapes`, to learn what stages send, and must have no effects.
        """
        if self._layout.stage_count == 1:
            for micro_batch in range(count):
                prepare_backward(self._modules[0], self._runtime, is_last=micro_batch == count - 1)
                loss = run(0, micro_batch, ())
                with record_function("backward"):
                    loss.backward()
            return
        if (key := (count, shapes())) not in self._schedules:
            if len(self._schedules) >= 4:  # Each holds receive buffers for a whole step.
                del self._schedules[next(iter(self._schedules))]
            self._schedules[key] = self._build(self.forward(probe, 1), count)
        schedule, stages = self._schedules[key]
        for stage in stages:
            stage.run = run
        unused = torch.zeros(count, device=self._runtime.device)  # torch insists on an input and a target.
        try:
            schedule.step(*[unused] if stages[0].is_first else [], target=unused, return_outputs=False)
        except RuntimeError as error:  # torch's stages wrap whatever a forward raises.
            if isinstance(error.__cause__, InputError):
                raise error.__cause__ from None
            raise
        for module in self._modules.values():
            reshard(module)

    @torch.no_grad()
    def forward(self, run: Run, count: int) -> dict[int, Shapes]:
        """Forward only, and returns the shapes that enter each local stage and the stage after it.

        torch's `eval` erases gradients and fails on V-shaped schedules. Here all ranks go through
        (micro-batch, stage) in one order, so blocking sends cannot deadlock.
        """
        shapes = {}
        carried: tuple[Tensor, ...] = ()
        for micro_batch in range(count):
            for stage in sorted(self._modules):
                if stage == 0:
                    carried = ()
                elif stage - 1 not in self._modules:
                    carried = self._receive(self._layout.rank_of_stage(stage - 1))
                shapes[stage] = _shapes(carried)
                output = run(stage, micro_batch, carried)
                if stage + 1 < self._layout.stage_count:
                    carried = _as_tuple(output, stage)
                    shapes[stage + 1] = _shapes(carried)
                    if stage + 1 not in self._modules:
                        self._send(carried, self._layout.rank_of_stage(stage + 1))
        return shapes

    def _header_route(self, rank: int) -> tuple[int, dict[str, Any]]:
        """Shapes go from host to host if they can, since reading them from a device would wait for it."""
        host = self._runtime.host_group
        assert self._group is not None
        route = {"group": host, "device": torch.device("cpu")} if host else {"device": self._runtime.device}
        return dist.get_global_rank(self._group, rank), {"group": self._group} | route

    def _send(self, tensors: tuple[Tensor, ...], rank: int) -> None:
        peer, route = self._header_route(rank)
        dist.send_object_list([_shapes(tensors)], peer, **route)
        for tensor in tensors:
            dist.send(tensor.contiguous(), group=self._group, group_dst=rank)

    def _receive(self, rank: int) -> tuple[Tensor, ...]:
        header: list[Any] = [None]
        peer, route = self._header_route(rank)
        dist.recv_object_list(header, peer, **route)
        tensors = tuple(
            torch.empty(shape, dtype=dtype, device=self._runtime.device) for shape, dtype in header[0]
        )
        for tensor in tensors:
            dist.recv(tensor, group=self._group, group_src=rank)
        return tensors

    def _build(self, shapes: dict[int, Shapes], count: int) -> tuple[Any, list[_TorchStage]]:
        def examples(entering: Shapes) -> tuple[Tensor, ...]:
            return tuple(
                torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)
                for shape, dtype in entering
            )

        stages = []
        for index, module in sorted(self._modules.items()):
            leaving = shapes.get(index + 1, [(torch.Size(), torch.float32)])
            stage = _TorchStage(
                module,
                index,
                self._layout.stage_count,
                self._runtime.device,
                # Without examples torch runs a forward and a backward of its own to find them.
                input_args=examples(shapes[index]) if index else torch.empty(1, device="meta"),
                output_args=examples(leaving),
                group=self._group,
                dw_builder=None if self._split_backward else lambda: lambda: None,
            )
            stage.shapes = leaving
            greet_only_other_ranks(stage)
            stages.append(stage)
        name = self._layout.pp_schedule
        given = stages[0] if name in ("gpipe", "1f1b") else stages
        return _SCHEDULES[name](
            given, count, loss_fn=lambda output, _: output[0].clone(), scale_grads=False
        ), stages
