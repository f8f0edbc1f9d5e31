"""A Transformers model that is called like the built-in decoder."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.errors import InputError
from meshwright.models.language.head import Head, choose_output
from meshwright.models.language.padding import require_padding_last
from meshwright.models.language.stream import IdArray, Stream


class CausalModel(nn.Module):
    """It is mixed into the model's own class, so that every weight keeps its name."""

    arguments: set[str]
    """The arguments that the model's own `forward` names."""
    language_head: Head
    has_plain_head: bool
    """Whether the model returns its output layer's result as it is, with no scale or cap."""
    uses_dropout: bool
    max_positions: int | None
    device: torch.device
    get_output_embeddings: Callable[[], Any]

    def forward(
        self,
        *,
        stream: Stream,
        input_ids: IdArray,
        position_ids: IdArray | None = None,
        attention_mask: IdArray | None = None,
        targets: IdArray | None = None,
        output: str | None = None,
    ) -> dict[str, Tensor]:
        output = choose_output(output, targets is not None)
        # Given a mask or a cache, Transformers lets packed documents attend to each other.
        require_padding_last(attention_mask)
        inputs = {"input_ids": self._on_device(input_ids)}
        if position_ids is not None and "position_ids" in self.arguments:
            inputs["position_ids"] = self._on_device(position_ids)
        run = functools.partial(super().forward, **inputs, use_cache=False, return_dict=True)
        layer = self.get_output_embeddings()
        is_one_product = self.has_plain_head and type(layer) is nn.Linear and layer.bias is None
        if not is_one_product and output != "hidden":
            return {output: self.language_head.of_logits(run().logits, stream, output)}
        hidden = None if layer is None else input_of(layer, run)
        if hidden is None or hidden.shape[:-1] != stream.shape:
            raise InputError(f"output='hidden' needs one output layer, which {type(self).__name__} lacks.")
        return {output: self.language_head(stream.from_rows(hidden), layer.weight, stream, output)}

    def next_logits(self, ids: Tensor, cache: list[Any]) -> Tensor:
        """Generation in one process: append `ids` to the text that `cache` holds, which starts as `[]`."""
        text, past = (torch.cat([cache[0], ids]), cache[1]) if cache else (ids, None)
        if self.max_positions and len(text) > self.max_positions:
            raise InputError(f"The text outgrows the model's {self.max_positions} positions; ask for less.")
        key = next((name for name in ("cache", "past_key_values") if name in self.arguments), "")
        # A model that has no cache under either name reads the whole text again.
        inputs = {"input_ids": text[None]} if past is None else {"input_ids": ids[None], key: past}
        outputs = super().forward(**inputs, use_cache=True, return_dict=True)
        cache[:] = text, outputs.get(key)
        return outputs.logits[0, -1]

    def train(self, mode: bool = True) -> "CausalModel":
        return super().train(mode and self.uses_dropout)

    def _on_device(self, values: IdArray) -> Tensor:
        return torch.as_tensor(values).to(self.device, torch.long, non_blocking=True)


@functools.cache
def causal_class(base: type[nn.Module]) -> type[CausalModel]:
    arguments = set(inspect.signature(base.forward).parameters)
    return type(base.__name__, (CausalModel, base), {"arguments": arguments})


class Reached(Exception):
    """A hook raises it to end a forward pass early, with a tensor."""


def input_of(layer: nn.Module, run: Callable[[], Any]) -> Tensor | None:
    """Run a model until it calls the `layer`, and return what it passes. None if it never does."""

    def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        raise Reached(inputs[0])

    try:
        with layer.register_forward_pre_hook(stop):
            run()
    except Reached as reached:
        return reached.args[0]
    return None
