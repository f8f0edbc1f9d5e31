"""A tree of small state as JSON, with its tensors stored beside the weights as `task/<number>`."""

from typing import Any, TypeVar

import torch

from meshwright.checkpoint.schema import TASK, LoopState, foreign_state, parse_state
from meshwright.checkpoint.store import Checkpoint
from meshwright.errors import InputError
from meshwright.runtime.shards import Shard

T = TypeVar("T")


def pack(tree: Any, owner: bool) -> tuple[Any, list[Shard]]:
    """Split a tree into JSON and tensors. Only the rank that is their `owner` writes the tensors."""
    shards: list[Shard] = []

    def packed(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            shards.append(Shard.whole(f"{TASK}{len(shards)}", value, owner))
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


def unpack(kind: type[T], packed: Any, checkpoint: Checkpoint) -> T:
    """Rebuild a tree that holds the fields of `kind`."""

    def unpacked(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        if tag == "tensor":
            return checkpoint.read(f"{TASK}{content}")
        if tag == "float":
            return float(content)
        if tag == "dict":
            return {unpacked(key): unpacked(item) for key, item in content}
        return {"list": list, "tuple": tuple}[tag](map(unpacked, content))

    try:
        values = unpacked(packed)
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError):
        raise foreign_state(checkpoint.folder, "its packed values are malformed") from None
    return parse_state(kind, values, checkpoint.folder)


def loop_state(checkpoint: Checkpoint) -> LoopState | None:
    """The state of a hand-written loop, or None if the trainer wrote the checkpoint."""
    return None if checkpoint.trainer else unpack(LoopState, checkpoint.state["loop"], checkpoint)
