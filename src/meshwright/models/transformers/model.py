"""A Transformers model that is called like the built-in decoder."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.errors import InputError
from meshwright.models.language.balancing import Balancer
from meshwright.models.language.head import Head
from meshwright.models.language.padding import require_padding_last
from meshwright.models.language.request import Request
from meshwright.models.language.stream import IdArray, Stream
from meshwright.models.lora.tokens import output_weight
from meshwright.models.provider import Stage
from meshwright.models.transformers import private, stages
from meshwright.models.transformers.call import Call, Calls, Reached
from meshwright.models.transformers.recipe import Recipe
from meshwright.models.transformers.routing import Routers
from meshwright.runtime.mesh import Mesh


class CausalModel(nn.Module):
    """One stage. It is mixed into the model's own class, so that every weight keeps its name."""

    arguments: set[str]
    """The arguments that the model's own `forward` names."""
    recipe: Recipe
    stage: Stage
    own_layers: range
    mesh: Mesh
    calls: Calls
    routers: Routers
    language_head: Head
    uses_dropout: bool
    max_positions: int | None = None
    gives_scores = False
    score: nn.Linear
    base_model: nn.Module
    get_output_embeddings: Callable[[], Any]

    @property
    def balancer(self) -> Balancer:
        return self.routers.balancer

    def forward(
        self,
        *carried: Tensor,
        stream: Stream,
        request: Request,
        input_ids: IdArray,
        position_ids: IdArray | None = None,
        attention_mask: IdArray | None = None,
        targets: IdArray | None = None,
    ) -> Any:
        """`carried` comes from the stage before."""
        call = self.calls.current = Call(stream, self.mesh, self.recipe.way == "stream")
        aux = stages.receive(carried, call, self.recipe, self.own_layers) if carried else None
        inputs = (
            self._flat(stream)
            if call.is_flat
            else self._rows(stream, input_ids, position_ids, attention_mask)
        )
        layer = self.get_output_embeddings()
        try:
            with self._stopping(layer, request):
                x, stopped = super().forward(**inputs, use_cache=False, return_dict=True).logits, False
        except Reached as reached:
            x, stopped = reached.args[0], True
        stages.require_whole_stage(call, stopped or self.stage.is_last)
        aux = self.routers.observe(call, aux, self.training)
        sent = None if self.stage.is_last else stages.send(x, call, aux)
        call.shared_states, call.is_over = {}, True
        if sent is not None:
            return sent

        if "hidden" in request.outputs and not (stopped and x.shape[:-1] == call.shape):
            raise InputError(f"output='hidden' needs one output layer, which {type(self).__name__} lacks.")
        x, head = x.squeeze(0) if call.is_flat else stream.from_rows(x), self.language_head
        layer = self.score if self.gives_scores else layer
        if stopped:
            outputs = head(
                x,
                output_weight(getattr(layer, "token_table", layer), head.vocabulary.start),
                stream,
                request,
                layer.bias,
            )
        else:
            outputs = head.of_logits(x, stream, request)
        if aux is not None:
            outputs["aux_loss"] = self.balancer.aux_loss(aux.view(stream.given_shape[:-1]))
        return outputs

    def _stopping(self, layer: Any, request: Request) -> contextlib.AbstractContextManager[Any]:
        """End the model's own `forward` before its logits, if the head can do without them."""
        if not self.stage.is_last or layer is None:
            return contextlib.nullcontext()
        if self.gives_scores:
            return self.base_model.register_forward_hook(lambda module, _, out: _stop(module, (out[0],)))
        is_chunked = self.recipe.chunks_loss and type(layer) is nn.Linear  # An adapter changes its type.
        if is_chunked or request.outputs == ("hidden",):
            return layer.register_forward_pre_hook(_stop)
        return contextlib.nullcontext()

    def _flat(self, stream: Stream) -> dict[str, Tensor]:
        ids = stream.indices.ids[None]
        # Without a mask, Transformers would guess at documents from the positions.
        return {
            "input_ids": ids,
            "position_ids": stream.indices.positions[None],
            "attention_mask": torch.ones_like(ids),
        }

    def _rows(
        self, stream: Stream, ids: IdArray, positions: IdArray | None, mask: IdArray | None
    ) -> dict[str, Tensor]:
        """Given a mask, Transformers would let packed documents attend to each other."""
        require_padding_last(mask)
        inputs = {"input_ids": ids}
        if positions is not None and self.recipe.way == "packed rows":
            inputs["position_ids"] = positions
        elif not stream.counts_along_rows:  # The model counts its own positions, perhaps not from 0.
            raise InputError(
                f"{type(self).__name__} takes one document a row, so position_ids must count from 0 in each."
            )
        device = stream.indices.ids.device
        return {
            name: torch.as_tensor(v).to(device, torch.long, non_blocking=True) for name, v in inputs.items()
        }

    def next_logits(self, ids: Tensor, cache: list[Any]) -> Tensor:
        """Generation in one process: append `ids` to the text that `cache` holds, which starts as `[]`."""
        self.calls.current = None
        text, past = (torch.cat([cache[0], ids]), cache[1]) if cache else (ids, None)
        if self.max_positions and len(text) > self.max_positions:
            raise InputError(f"The text outgrows the model's {self.max_positions} positions; ask for less.")
        key = next((name for name in ("cache", "past_key_values") if name in self.arguments), "")
        # A model that has no cache under either name reads the whole text again.
        inputs = {"input_ids": text[None]} if past is None else {"input_ids": ids[None], key: past}
        with contextlib.ExitStack() as stack:
            if self.recipe.way == "stream":  # The stream's attention takes no cache.
                private.choose_attention_function(self, "eager")
                stack.callback(private.choose_attention_function, self, self.recipe.attention or "")
            outputs = super().forward(**inputs, use_cache=True, return_dict=True)
        cache[:] = text, outputs.get(key)
        return outputs.logits[0, -1]

    def train(self, mode: bool = True) -> "CausalModel":
        """Without dropout only the stage itself is in training mode, so that it counts its experts' load."""
        super().train(mode and self.uses_dropout)
        self.training = mode
        return self


@functools.cache
def causal_class(base: type[nn.Module]) -> type[CausalModel]:
    arguments = set(inspect.signature(base.forward).parameters)
    return type(base.__name__, (CausalModel, base), {"arguments": arguments})


def _stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    raise Reached(inputs[0])
