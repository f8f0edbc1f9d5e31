"""One micro-batch on its way through a stage, as the modules inside a Transformers model see it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright.kernels.attention import Spans
from meshwright.models.language.stream import Stream
from meshwright.runtime.mesh import Mesh


class Call:
    def __init__(self, stream: Stream, mesh: Mesh, is_flat: bool) -> None:
        self.stream, self.mesh, self.is_flat = stream, mesh, is_flat
        self.shape = (1, stream.size) if is_flat else stream.shape
        """The shape of the model's `input_ids`."""
        self.received: Tensor | None = None
        """What the stage before sent, until the first block takes it."""
        self.shared_states: dict[Any, tuple[Tensor, ...]] = {}
        self.scores: dict[int, Tensor] = {}
        self.choices: dict[int, Tensor] = {}
        """What each router gave, by its index."""
        self.is_over = False
        """Set after forward. A score noted in a recomputation would keep that block's activations."""

    @cached_property
    def host_spans(self) -> Spans:
        share = self.stream.share
        return Spans(torch.from_numpy(share.q_bounds), torch.from_numpy(share.k_bounds), self.stream.longest)

    def by_input(self, of_real_tokens: np.ndarray, padding: int) -> np.ndarray:
        """Values for the stream's real tokens, arranged like the model's `input_ids`."""
        values, tokens = np.full(self.shape, padding), self.stream.share.tokens
        values.flat[np.arange(len(tokens)) if self.is_flat else self.stream.real] = of_real_tokens[tokens]
        return values


class Calls:
    """It holds a stage's current call, or None during generation.

    A recomputed block runs when another micro-batch is current. So it gets its call as an argument, and makes
    it current again while it runs.
    """

    current: Call | None = None


class Reached(Exception):
    """It ends a forward pass early, with a tensor. Raised inside a block, it would skip FSDP's hooks."""


def first_tensor(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def hidden_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


def with_hidden(x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return ((x, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": x})


def map_arguments(
    change: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Any]:
    """Apply `change` to each argument, and to what plain tuples and dicts among them hold."""

    def changed(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(changed, value))
        return {key: changed(item) for key, item in value.items()} if type(value) is dict else change(value)

    return changed(args), changed(kwargs)
