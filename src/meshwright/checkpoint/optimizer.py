"""An optimizer's state in a checkpoint, for the trainer and for a hand-written loop alike.

Each tensor or number is stored as `optimizer/<weight>/<key>`. In release 0.1.0 a hand-written loop stored
only the tensors of a weight's shape there, and all else in `LoopState.rest`, so reading takes both.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from meshwright.checkpoint.schema import OPTIMIZER
from meshwright.checkpoint.store import Checkpoint
from meshwright.checkpoint.tree import loop_state
from meshwright.runtime.private import local_tensor
from meshwright.runtime.shards import Shard

_NUMBER = ":number"  # Ends the key of a value that the optimizer keeps as a Python number.


def encode_entry(weight: str, key: str, value: Tensor | float) -> tuple[str, Tensor]:
    """The checkpoint's key and tensor for one entry of a weight's state."""
    name = f"{OPTIMIZER}{weight}/{key}"
    if isinstance(value, Tensor):
        return name, value
    return name + _NUMBER, torch.tensor(value, dtype=torch.int64 if isinstance(value, int) else torch.float64)


def read_optimizer_state(
    checkpoint: Checkpoint, weights: Mapping[Tensor, Shard]
) -> dict[str, dict[str, Any]]:
    """The state of each of `weights`, by name. An entry of a weight's shape is split and placed like it."""
    by_name = {shard.name: (weight, shard) for weight, shard in weights.items()}
    rest = loop.rest if (loop := loop_state(checkpoint)) else {}
    state, shards = {name: rest.get(name, {}) for name in by_name}, []
    for path, entry in checkpoint.under(OPTIMIZER).items():
        name, _, key = path.rpartition("/")
        if name not in by_name:  # Another stage holds this weight, or it is frozen now.
            continue
        weight, shard = by_name[name]
        if key.endswith(_NUMBER):
            state[name][key.removesuffix(_NUMBER)] = checkpoint.read(OPTIMIZER + path).item()
        elif entry.shape == shard.shape:
            state[name][key] = torch.zeros_like(weight, dtype=entry.dtype)
            shards.append(replace(shard, name=OPTIMIZER + path, local=local_tensor(state[name][key])))
        else:
            state[name][key] = checkpoint.read(OPTIMIZER + path)
    checkpoint.read_into(shards)
    return state
