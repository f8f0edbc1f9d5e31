"""Keeping a model's frozen projections in four bits: packing a stage, and filling and reading its shards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from meshwright.config import DistributedConfig
from meshwright.errors import InputError
from meshwright.kernels.nf4 import (
    BLOCK,
    BLOCK_BYTES,
    SUFFIX,
    pack,
    packed_width,
    require_bitsandbytes,
    unpack,
)
from meshwright.models.language.provider import LanguageModelProvider
from meshwright.parallel.splits import splits_of
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Box, Shard
from meshwright.weights.lazy import LazyTensor


def check_quantize(layout: DistributedConfig) -> None:
    require_bitsandbytes()
    if torch.__version__ < "2.13" and layout.dp * layout.cp * layout.ep > 1:
        raise InputError(
            "model.quantize under FSDP needs torch 2.13, which can shard weights that are bytes."
        )


def frozen_projections(provider: LanguageModelProvider, module: nn.Module) -> list[str]:
    return [name for name in provider.projections(module) if not module.get_parameter(name).requires_grad]


def pack_stage(module: nn.Module, names: Sequence[str], runtime: Runtime) -> None:
    """Replace these weights of a stage on the meta device, after tp has split them.

    Each leaves a NaN of its shape behind, for code that asks for its shape, dtype or device.
    """
    for name in names:
        path, _, leaf = name.rpartition(".")
        owner: Any = module.get_submodule(path)
        shape, split = getattr(owner, leaf).shape, splits_of(owner).get(leaf)
        if split and split.dim == len(shape) - 1:
            stop = split.start + shape[-1]
            if split.start % BLOCK or (stop % BLOCK and stop < split.whole):
                raise InputError(
                    f"distributed.tp={runtime.layout.tp} would cut {name} inside a block of {BLOCK} "
                    f"quantised values, since it leaves a rank {shape[-1]} of its {split.whole} columns; use "
                    f"a tp that leaves each a multiple of {BLOCK}."
                )
            split = replace(split, start=packed_width(split.start), whole=packed_width(split.whole))
        if split:
            splits_of(owner)[leaf + SUFFIX] = split
        packed = torch.empty(*shape[:-1], packed_width(shape[-1]), dtype=torch.uint8, device="meta")
        delattr(owner, leaf)
        setattr(owner, leaf + SUFFIX, nn.Parameter(packed, requires_grad=False))
        setattr(
            owner, leaf, torch.full((), torch.nan, dtype=runtime.dtype, device=runtime.device).expand(shape)
        )


@dataclass(frozen=True)
class Quantized:
    """This rank's part of a quantised weight."""

    packed: Shard
    name: str
    shape: tuple[int, ...]
    """The name and the whole shape of the weight that it stands for."""

    @property
    def box(self) -> Box:
        (*corner, first), (*size, width) = self.packed.start, self.packed.local.shape
        start = first // BLOCK_BYTES * BLOCK
        return Box((*corner, start), (*size, min(width // BLOCK_BYTES * BLOCK, self.shape[-1] - start)))

    def unpacked(self) -> Shard:
        packed, box = self.packed.local, self.box
        values = unpack(packed, box.size[-1], torch.float32) if packed.numel() else torch.empty(box.size)
        return replace(self.packed, name=self.name, shape=self.shape, start=box.start, local=values.cpu())


def quantized_among(shards: Sequence[Shard], shapes: dict[str, tuple[int, ...]]) -> Iterator[Quantized]:
    for shard in shards:
        if shard.name not in shapes and (name := shard.name.removesuffix(SUFFIX)) in shapes:
            yield Quantized(shard, name, shapes[name])


def fill_quantized(weights: Sequence[Quantized], provider: LanguageModelProvider, seed: int) -> None:
    """One weight at a time is unquantised. A block is within a shard, so the layout changes no value."""
    tensors = provider.pretrained_tensors() if weights else {}
    for weight in weights:
        packed, box = weight.packed.local, weight.box
        if not packed.numel():
            continue
        if weight.name in tensors:
            values = tensors[weight.name].read(box)
        else:
            provider.initialize(
                Shard(weight.name, weight.shape, box.start, values := torch.empty(box.size)), seed
            )
        packed.copy_(pack(values.to(packed.device)))


def as_quantized(tensor: LazyTensor) -> LazyTensor:
    """The values that a weight has once it is quantised."""
    width = tensor.shape[-1]
    return LazyTensor(
        tensor.shape,
        torch.float32,
        lambda box: unpack(pack(tensor.whole()), width, torch.float32)[box.slices],
    )
