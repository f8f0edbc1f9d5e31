"""What happens at the door of each block: it is given its micro-batch, and it hands back what it shares."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from meshwright.kernels.attention import Spans
from meshwright.kernels.choose import Kernels
from meshwright.models.transformers.attention import Documents, Window
from meshwright.models.transformers.call import Calls, map_arguments
from meshwright.parallel.blocks import Part
from meshwright.runtime.private import mark_rows_dynamic


def give_documents(block: nn.Module, calls: Calls, kernels: Kernels) -> None:
    """Turn each mask among the block's arguments into the current micro-batch's documents."""

    def bind(value: Any) -> Any:
        if (call := calls.current) is not None and isinstance(value, Window):
            indices = call.stream.indices
            spans = Spans(indices.q_bounds, indices.k_bounds, call.stream.longest)
            return Documents(spans, call.host_spans, indices.keys, value.size, kernels, call.mesh.cp)
        if call is not None and isinstance(value, Tensor) and value.shape[:2] == call.shape:
            mark_rows_dynamic(value, dim=1)
        return value

    block.register_forward_pre_hook(lambda _, *arguments: map_arguments(bind, *arguments), with_kwargs=True)


def return_shared_states(block: nn.Module, calls: Calls, argument: str) -> None:
    """Have the block return the keys and values that it would put into a shared dict.

    A compiled or recomputed block must not change its arguments, and a pipeline has to find them.
    """

    def give(_: nn.Module, args: Any, kwargs: Any) -> Any:
        return (
            None if calls.current is None else (args, kwargs | {argument: dict(calls.current.shared_states)})
        )

    def take(_: nn.Module, inputs: Any, output: Any) -> Any:
        if calls.current is not None:
            calls.current.shared_states |= output[1]
            return output[0]
        return None

    forward = block.forward

    def returning(*args: Any, **kwargs: Any) -> Any:
        if type(given := kwargs[argument]) is not dict:  # Generation keeps the model's own.
            return forward(*args, **kwargs)
        states = dict(given)
        output = forward(*args, **kwargs | {argument: states})
        return output, {key: value for key, value in states.items() if key not in given}

    block.forward = returning
    block.register_forward_pre_hook(give, with_kwargs=True)
    block.register_forward_hook(take)


def run_in_parts(block: nn.Module, calls: Calls, special: Mapping[nn.Module, list[Part]]) -> None:
    """Leave the block's own `forward` uncompiled, since its `special` modules read the current call.

    They are compiled and recomputed as the mapping says, and the modules around them each as a whole.
    """
    forward = block.forward

    def with_call(*args: Any, own_call: Any, **kwargs: Any) -> Any:
        before, calls.current = calls.current, own_call
        try:
            return forward(*args, **kwargs)
        finally:
            calls.current = before

    block.forward = with_call
    block.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"own_call": calls.current}), with_kwargs=True
    )
    block.traced_parts = partial(_parts, block, special)  # type: ignore[assignment]


def _parts(module: nn.Module, special: Mapping[nn.Module, list[Part]], recompute: str) -> list[Part]:
    if module in special:
        return special[module]
    if isinstance(module, nn.ModuleList | nn.ModuleDict) or any(
        inner in special for inner in module.modules()
    ):
        return [part for child in module.children() for part in _parts(child, special, recompute)]
    return whole_part(module)


def whole_part(module: nn.Module) -> list[Part]:
    """The module as one part, unless there is nothing in it to fuse or to save."""
    is_trivial = isinstance(module, nn.Linear) or next(module.parameters(), None) is None
    return [] if is_trivial else [(module, "forward")]
