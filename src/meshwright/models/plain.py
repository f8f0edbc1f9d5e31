"""A user's `nn.Module` as a provider: it gets FSDP and HSDP, and keeps the weights that it came with."""

import copy
from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist
from torch import nn

from meshwright.models.provider import ModelProvider, Stage
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Shard


class ModuleProvider(ModelProvider):
    """It trains a copy, and leaves the user's module as it is."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {**dict(self.module.named_parameters()), **dict(self.module.named_buffers())}

    def build(self, stage: Stage, runtime: Runtime) -> nn.Module:
        on_meta = {
            id(t): nn.Parameter(t.detach().to("meta"), t.requires_grad)
            if isinstance(t, nn.Parameter)
            else t.to("meta")
            for t in self._tensors().values()
        }
        with torch.device("cpu"):
            return copy.deepcopy(self.module, on_meta)

    def load(self, shards: Sequence[Shard], runtime: Runtime) -> Collection[str]:
        """Load the main rank's values, since each rank may have drawn its own."""
        tensors = {name: tensor for name, tensor in self._tensors().items() if not tensor.is_meta}
        for shard in shards:
            if shard.name in tensors:
                whole = tensors[shard.name].detach().to(runtime.device, copy=True).contiguous()
                if runtime.is_distributed:
                    dist.broadcast(whole, 0, runtime.mesh.world.group)
                shard.local.copy_(whole[shard.box.slices])
        return tensors.keys()

    def describe(self) -> str:
        return f"the plain module {type(self.module).__name__}"
