"""Initialising a tensor as its layer would, in a way that does not depend on the layout."""

import copy

import torch
from torch import nn

from meshwright.models.init import init_normal, init_uniform
from meshwright.runtime.seeds import derive_seed
from meshwright.runtime.shards import Shard


@torch.no_grad()
def initialize_like(layer: nn.Module, shard: Shard, seed: int) -> None:
    """Fill the shard as the meta `layer` would reset its whole tensor. What it does not reset is left."""
    path, _, leaf = shard.name.rpartition(".")
    reset = getattr(type(layer), "reset_parameters", None) or getattr(type(layer), "_reset_parameters", None)
    if reset is None or not shard.local.numel():
        return
    # The two kinds that can be too large to draw whole on every rank.
    if reset is nn.Linear.reset_parameters and leaf in ("weight", "bias"):
        init_uniform(shard, seed, layer.get_parameter("weight").shape[1] ** -0.5)
    elif reset is nn.Embedding.reset_parameters and leaf == "weight":
        init_normal(shard, seed, 1.0)
        if isinstance(pad := layer.padding_idx, int) and 0 <= pad - shard.start[0] < len(shard.local):
            shard.local[pad - shard.start[0]] = 0
    elif shard.local.dtype != torch.bool:  # Copying a mask would hide that the layer left it unset.
        whole = copy.deepcopy(layer).to_empty(device="cpu", recurse=False)
        getattr(whole, leaf)[shard.box.slices] = shard.local.cpu()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, path))
            reset(whole)
        shard.local.copy_(getattr(whole, leaf)[shard.box.slices])
