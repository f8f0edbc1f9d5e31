"""The tensors of a split model as `Shard`s, and the last sums of their gradients.

FSDP sums a gradient over the data-parallel ranks. What is left is done here once a step, on the shards:
weights that tp does not split are summed over tp, and weights that several stages hold over those stages.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshwright.errors import InputError
from meshwright.parallel.fsdp import units
from meshwright.parallel.splits import LocalPart, holds_experts, splits_of
from meshwright.runtime.device import is_accelerator
from meshwright.runtime.private import foreach_add_, foreach_copy_, local_tensor, note_used_weights
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Copies, Shard

_BUCKET = 1 << 24  # Elements in one all-reduce.


@dataclass(frozen=True, eq=False)
class _HeldWeight:
    shard: Shard
    parameter: nn.Parameter
    has_master: bool
    """`shard.local` is a float32 copy of a low-precision parameter, which FSDP would otherwise provide."""
    sum_over_tp: bool


class Weights:
    """Every parameter and buffer of this rank's stages. Making one is a collective call."""

    def __init__(
        self, stages: Sequence[nn.Module], runtime: Runtime, masters: bool, offload: bool = False
    ) -> None:
        """With `offload`, the float32 copies of the trained weights are on the host."""
        self._runtime, self._offload = runtime, offload
        self._downloads: dict[Shard, Tensor] = {}
        found = [list(_named_tensors(stage)) for stage in stages]
        holders = self._find_holders([names[0] for stage in found for names, _, _ in stage])
        self._weights: list[_HeldWeight] = []
        self.buffers: list[Shard] = []
        self.transient: set[str] = set()
        """Buffers that are not part of the model's state."""
        self.trainable_by_stage: list[list[Shard]] = []
        self._used: set[Tensor] = set()
        """The parameters that have got a gradient on this rank in this step."""
        seen: set[str] = set()
        for stage, tensors in zip(stages, found, strict=True):
            before = len(self._weights)
            for names, module, tensor in tensors:
                first_copy = holders[names[0]][0] == runtime.mesh.pp.rank and names[0] not in seen
                seen.add(names[0])
                self._add(names, module, tensor, first_copy, masters)
            _add_by_unit(stage, [w for w in self._weights[before:] if w.shard.trainable])
            for unit in units(stage):
                note_used_weights(unit, self._used)
            self.trainable_by_stage.append([w.shard for w in self._weights[before:] if w.shard.trainable])
            self.transient |= dict(stage.named_buffers()).keys() - stage.state_dict().keys()
        self.parameters = [weight.shard for weight in self._weights]
        self.trainable = [shard for shard in self.parameters if shard.trainable]
        self.buffer_names = {
            n for held in runtime.all_gather_objects([b.name for b in self.buffers], "pp") for n in held
        }
        """The names of the whole model's buffers."""
        self._ties = self._group_ties(holders)

    def _add(
        self, names: list[str], module: nn.Module, tensor: Tensor, first_copy: bool, masters: bool
    ) -> None:
        mesh = self._runtime.mesh
        split = splits_of(module).get(names[0].rpartition(".")[2])
        shape, start = _locate(tensor, split)
        local = local_tensor(tensor).detach()
        if not isinstance(tensor, nn.Parameter):
            owner = first_copy and mesh.dp.rank == mesh.sequence.rank == 0
            self.buffers.append(Shard(names[0], shape, start, local, owner, False, tuple(names[1:])))
            return
        is_expert = holds_experts(module)
        axes = [mesh.edp_replicate] if is_expert else [mesh.dp_replicate] + ([] if split else [mesh.tp])
        has_master = tensor.requires_grad and (self._offload or (masters and local.dtype == torch.bfloat16))
        on_device = None
        if has_master and self._offload:
            on_device = local.new_empty((), dtype=torch.float32).expand(local.shape)
            local = _host_buffer(local)
        elif has_master:
            local = local.float()
        copies = Copies.along(axes) if first_copy else None
        owner = copies is not None and copies.index == 0
        shard = Shard(
            names[0], shape, start, local, owner, tensor.requires_grad, tuple(names[1:]), copies, on_device
        )
        if has_master:
            holder = shard.gradient_holder
            tensor.register_post_accumulate_grad_hook(lambda parameter: _move_gradient(parameter, holder))
        self._weights.append(_HeldWeight(shard, tensor, has_master, not is_expert and split is None))

    def _find_holders(self, names: list[str]) -> dict[str, list[int]]:
        """For each name in the whole model, the pipeline rank of each stage that holds it."""
        holders = defaultdict(list)
        for rank, held in enumerate(self._runtime.all_gather_objects(names, "pp")):
            for name in held:
                holders[name].append(rank)
        return holders

    def _group_ties(
        self, holders: dict[str, list[int]]
    ) -> list[tuple[list[Shard], dist.ProcessGroup | None]]:
        runtime, ties = self._runtime, []
        stride = runtime.world_size // runtime.mesh.pp.size
        for name in sorted(name for name, ranks in holders.items() if len(ranks) > 1):
            ranks = sorted(set(holders[name]))
            partition = [[rank * stride + offset for rank in ranks] for offset in range(stride)]
            group = runtime.groups.mine(partition) if len(ranks) > 1 else None
            if copies := [shard for shard in self.trainable if shard.name == name]:
                ties.append((copies, group))
        return ties

    def collect_gradients(self) -> None:
        """Put each gradient's whole sum in `shard.local.grad`. All ranks call it after the last backward."""
        trained = [weight for weight in self._weights if weight.shard.trainable]
        for weight in trained:
            local = weight.shard.gradient_holder
            _move_gradient(weight.parameter, local)
            if local.grad is None:  # Another rank may have used it, so it takes part in the sums.
                local.grad = local.new_zeros(local.shape)
            elif not isinstance(weight.parameter, DTensor):
                self._used.add(weight.parameter)
        if (tp := self._runtime.mesh.tp.group) is not None:
            _sum_in_buckets([gradient_of(w.shard) for w in trained if w.sum_over_tp], tp)
        for copies, group in self._ties:
            total = gradient_of(copies[0])
            for other in copies[1:]:
                total += gradient_of(other)
            if group is not None and total.numel():
                dist.all_reduce(total, group=group)
            for other in copies[1:]:
                gradient_of(other).copy_(total)

    def drop_unused_gradients(self, names: Sequence[str]) -> None:
        """Leave each weight that no rank used without a gradient, so that the optimizer passes over it.

        It is a collective call, with the `names` of all trained weights. It does not wait for the device.
        """
        mine = {weight.shard.name for weight in self._weights if weight.parameter in self._used}
        used = dict(zip(names, self._runtime.each_on_any_rank([name in mine for name in names]), strict=True))
        for shard in self.trainable:
            if not used[shard.name]:
                shard.gradient_holder.grad = None

    def download_gradients(self) -> None:
        """Give the offloaded weights their gradients. It waits for the device."""
        for shard in self.trainable:
            if shard.on_device is not None and (gradient := shard.on_device.grad) is not None:
                if shard not in self._downloads:
                    self._downloads[shard] = _host_buffer(gradient)
                shard.local.grad = self._downloads[shard].copy_(gradient, non_blocking=True)
        if is_accelerator(self._runtime.device):
            torch.accelerator.current_stream(self._runtime.device).synchronize()

    def clear_gradients(self) -> None:
        self._used.clear()
        for shard in self.trainable:
            shard.local.grad = shard.gradient_holder.grad = None

    def publish(self) -> None:
        """Copy the master weights into the low-precision parameters that forward reads."""
        copied = [weight for weight in self._weights if weight.has_master]
        targets, masters = (
            [local_tensor(w.parameter).detach() for w in copied],
            [w.shard.local for w in copied],
        )
        if self._offload:  # The device rounds them, since a copy that converts would wait for it.
            for target, master in zip(targets, masters, strict=True):
                target.copy_(master.to(target.device, non_blocking=True))
            if is_accelerator(self._runtime.device):  # The host may change the masters next.
                torch.accelerator.current_stream(self._runtime.device).synchronize()
        elif copied:
            foreach_copy_(targets, masters)


def gradient_of(shard: Shard) -> Tensor:
    gradient = shard.gradient_holder.grad
    assert gradient is not None
    return gradient


def _host_buffer(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=torch.float32, device="cpu", pin_memory=is_accelerator(like.device))


def _move_gradient(parameter: Tensor, local: Tensor) -> None:
    if parameter.grad is not None:
        gradient, parameter.grad = local_tensor(parameter.grad), None
        if gradient.is_sparse:
            raise InputError("Sparse gradients are not supported; build embeddings with sparse=False.")
        # Fused optimizers walk a gradient's memory as if it were laid out like the weight.
        local.grad = (
            gradient.to(local.dtype).contiguous() if local.grad is None else local.grad.add_(gradient)
        )


def _add_by_unit(stage: nn.Module, weights: list[_HeldWeight]) -> None:
    """Have each FSDP unit add a micro-batch's gradients to the step's in one launch for all its weights."""
    left = {weight.parameter: weight for weight in weights if isinstance(weight.parameter, DTensor)}
    for unit in reversed(list(units(stage))):  # Inner units first.
        if members := [left.pop(p) for p in unit.parameters() if p in left]:  # type: ignore[attr-defined]
            # FSDP calls a weight's hook on the stream of the reduction, after it has set that gradient.
            hook = functools.partial(_add_when_all_have_come, members)
            for member in members:
                member.parameter.register_post_accumulate_grad_hook(hook)


def _add_when_all_have_come(members: list[_HeldWeight], _: Tensor) -> None:
    arrived: list[Any] = [member.parameter.grad for member in members]
    if any(gradient is None for gradient in arrived):
        return
    if members[0].shard.gradient_holder.grad is None:
        for member in members:
            _move_gradient(member.parameter, member.shard.gradient_holder)
        return
    foreach_add_([gradient_of(member.shard) for member in members], list(map(local_tensor, arrived)))
    for member in members:
        member.parameter.grad = None


def _sum_in_buckets(tensors: list[Tensor], group: dist.ProcessGroup) -> None:
    bucket: list[Tensor] = []
    size = 0
    for index, tensor in enumerate(tensors, 1):
        bucket.append(tensor)
        size += tensor.numel()
        if size >= _BUCKET or (index == len(tensors) and size):
            flat = torch.cat([member.flatten() for member in bucket])
            dist.all_reduce(flat, group=group)
            for member, total in zip(bucket, flat.split([member.numel() for member in bucket]), strict=True):
                member.copy_(total.view_as(member))
            bucket, size = [], 0


def _named_tensors(stage: nn.Module) -> Iterator[tuple[list[str], nn.Module, Tensor]]:
    """Each distinct tensor, with all its names and the module that holds the first."""
    names: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in (
        *stage.named_parameters(remove_duplicate=False),
        *stage.named_buffers(remove_duplicate=False),
    ):
        names[tensor].append(name)
    for tensor, its_names in names.items():
        yield its_names, stage.get_submodule(its_names[0].rpartition(".")[0]), tensor


def _locate(tensor: Tensor, split: LocalPart | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The whole shape, and where the local part starts. FSDP's shard lies within the tp or ep cut."""
    shape, start = list(tensor.shape), [0] * tensor.ndim
    if isinstance(tensor, DTensor):
        mesh, dim = tensor.device_mesh, tensor.placements[-1].dim  # type: ignore[attr-defined]
        chunk = -(-shape[dim] // mesh.size(mesh.ndim - 1))
        start[dim] = min(chunk * mesh.get_local_rank(mesh.ndim - 1), shape[dim])
    if split is not None:
        shape[split.dim] = split.whole
        start[split.dim] += split.start
    return tuple(shape), tuple(start)
