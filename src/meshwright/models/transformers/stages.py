"""Cutting a Transformers model into pipeline stages, each of which still runs the model's own `forward`.

Earlier stages' blocks pass their input on, the first own block swaps its input for what was received, and the
next stage's first block ends the pass. The small modules outside the blocks stay on every stage.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshwright.errors import InputError
from meshwright.models.provider import Stage
from meshwright.models.transformers.call import Call, Calls, Reached, hidden_of, with_hidden
from meshwright.models.transformers.recipe import Recipe
from meshwright.models.transformers.tensor import remove_embedding


class AbsentBlock(nn.Module):
    """Another stage's block. It answers for that block's attributes, which some models' loops read."""

    def __init__(self, block: nn.Module, outputs: int, ends_stage: bool) -> None:
        super().__init__()
        vars(self).update(stands_for=block, outputs=outputs, ends_stage=ends_stage)  # Not as a child.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "traced_parts":
            raise AttributeError(name)
        return getattr(self.stands_for, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = hidden_of(args, kwargs)
        if self.ends_stage:
            raise Reached(x)
        return (x, *[None] * (self.outputs - 1)) if self.outputs else x


def keep_blocks(model: nn.Module, recipe: Recipe, layers: range) -> None:
    stack: Any = model.get_submodule(recipe.stack)
    for index in set(range(len(stack))).difference(layers):
        stack[index] = AbsentBlock(stack[index], recipe.block_outputs, index >= layers.stop)


def cut_stage(model: Any, needs_embedding: bool, device: torch.device, dtype: torch.dtype) -> None:
    """Remove what other stages hold. With `needs_embedding`, later blocks read the embedding too."""
    stage: Stage = model.stage
    if not stage.is_first:
        first = model.get_submodule(model.recipe.stack)[model.own_layers.start]
        first.register_forward_pre_hook(_Entrance(model.calls), with_kwargs=True, prepend=True)
    keep_blocks(model, model.recipe, model.own_layers)
    table, layer = model.get_input_embeddings(), model.get_output_embeddings()
    if not (model.recipe.chunks_loss and isinstance(table, nn.Embedding)):
        return
    weights = [weight for _, weight in model.named_parameters(remove_duplicate=False)]
    holders, is_tied = sum(weight is table.weight for weight in weights), table.weight is layer.weight
    keeps_table = stage.is_first or needs_embedding or (is_tied and stage.is_last) or holders > 1 + is_tied
    if not (stage.is_last or (is_tied and keeps_table)):  # A tie stays, since either name may come first.
        layer.weight = layer.lora_tokens = None
    if not keeps_table:
        remove_embedding(table, device, dtype)


class _Entrance:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def __call__(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        call, stand_in = self._calls.current, hidden_of(args, kwargs)
        assert call is not None and call.received is not None
        x, call.received = call.received[: stand_in.numel()].view(stand_in.shape), None
        return with_hidden(x, args, kwargs)


def send(x: Tensor, call: Call, aux: Tensor | None) -> tuple[Tensor, ...]:
    """What a stage returns. A pipeline sends tensors of one shape, so a short stream is padded."""
    extra = call.stream.capacity - call.stream.size if call.is_flat else 0
    shared = [F.pad(t, (0, 0, 0, extra)) for _, pair in sorted(call.shared_states.items()) for t in pair]
    shared = [t.flatten().view(t.shape) for t in shared]  # torch 2.11 also wants the same strides each time.
    x = F.pad(x.flatten(), (0, x.numel() // call.shape[1] * extra))
    return x, *shared, *([] if aux is None else [aux])


def receive(carried: tuple[Tensor, ...], call: Call, recipe: Recipe, layers: range) -> Tensor | None:
    """Put what the stage before sent into the call, and return the auxiliary loss so far."""
    x, *rest = carried
    for key in sorted(key for key, block in recipe.shared_states if block < layers.start):
        k, v, *rest = rest
        call.shared_states[key] = k[:, :, : call.shape[1]], v[:, :, : call.shape[1]]
        x = x + k[:0].sum() + v[:0].sum()  # A pipeline sends back a gradient for each, used or not.
    call.received = x
    return rest[0] if rest else None


def require_whole_stage(call: Call, reached_its_end: bool) -> None:
    if call.received is not None or not reached_its_end:
        raise InputError("The model skipped a block at which its pipeline is cut; turn off its layerdrop.")
