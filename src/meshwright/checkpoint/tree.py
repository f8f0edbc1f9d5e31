"""A tree of small state as JSON, with its tensors stored beside the weights as `task/<number>`."""

from typing import Any

import torch

from meshwright.checkpoint.store import Checkpoint
from meshwright.errors import InputError
from meshwright.runtime.shards import Shard


def pack(tree: Any, owner: bool) -> tuple[Any, list[Shard]]:
    """The JSON and the tensors. One rank is their `owner`."""
    shards: list[Shard] = []

    def packed(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            shards.append(Shard(f"task/{len(shards)}", tuple(value.shape), (0,) * value.ndim, value, owner))
            return {"tensor": len(shards) - 1}
        if isinstance(value, dict):
            return {"dict": [[packed(key), packed(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [packed(item) for item in value]}
        if isinstance(value, float):
            return {"float": repr(float(value))}  # JSON has no infinity.
        if isinstance(value, str | int | None):
            return value
        raise InputError(
            f"State may hold tensors, numbers, text, lists and dicts; not a {type(value).__name__}."
        )

    return packed(tree), shards


def unpack(value: Any, checkpoint: Checkpoint) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return checkpoint.read(f"task/{content}")
    if kind == "float":
        return float(content)
    if kind == "dict":
        return {unpack(key, checkpoint): unpack(item, checkpoint) for key, item in content}
    return (list if kind == "list" else tuple)(unpack(item, checkpoint) for item in content)
