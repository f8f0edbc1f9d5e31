"""A model's repeated blocks: finding them, recomputing them and compiling them.

Both wrap a block's methods in place, so that no wrapper appears in a name.
"""

import contextlib
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from meshwright.kernels import attention, products
from meshwright.kernels.compiling import compile_function
from meshwright.parallel.splits import holds_experts
from meshwright.runtime.mesh import Mesh
from meshwright.runtime.private import COLLECTIVE_OPERATORS, TorchDispatchMode, map_tensors

# What `selective` does not run again. `topk` is among them so that backward sees the routing of forward.
KEPT_OPERATORS = frozenset({*products.OPERATORS, *attention.OPERATORS, *COLLECTIVE_OPERATORS, "topk"})
Part = tuple[Any, str]
"""A method of a module, or of an object that computes for one."""


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost containers that hold composite modules."""
    children = list(module.children())
    if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        blocks = [child for child in children if _is_block(child)]
        if blocks:
            return list(dict.fromkeys(blocks))
    return list(dict.fromkeys(block for child in children for block in repeated_blocks(child)))


def _is_block(module: nn.Module) -> bool:
    is_called = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    return is_called and any(next(child.parameters(), None) is not None for child in module.children())


def _parts_of(block: nn.Module, mode: str, mesh: Mesh) -> list[Part]:
    """The methods that are each compiled and recomputed as one. A block may name its `traced_parts`."""
    if (traced_parts := getattr(block, "traced_parts", None)) is not None:
        return traced_parts(mode)
    return [(part, "forward") for part in (_around_experts(block) if mesh.stage.size > 1 else [block])]


def _around_experts(block: nn.Module) -> list[nn.Module]:
    """The largest parts of a block that do not enclose its experts, and the experts themselves.

    Exchanging tokens and gathering experts cannot be traced. Nor can `selective` replay them: it goes by the
    count of operators, and the experts' FSDP unit runs others the second time.
    """
    if holds_experts(block) or not any(map(holds_experts, block.modules())):
        return [block]
    return [part for child in block.children() for part in _around_experts(child)]


def recompute_and_compile(block: nn.Module, mode: str, compiled: bool, mesh: Mesh) -> None:
    parts = _parts_of(block, mode, mesh)
    recomputes_whole = mode == "full" and len(parts) > 1
    for module, method in parts:
        if not recomputes_whole:
            recompute(module, mode, method, getattr(block, "edits_in_place", True))
        if compiled:
            setattr(module, method, compile_function(getattr(module, method), mesh.sequence.size > 1))
    if recomputes_whole:
        recompute(block, mode)


def _is_kept(operator: Any) -> bool:
    name = operator.__name__.partition(".")[0]
    return name in KEPT_OPERATORS or name.startswith("_scaled_dot_product")


def _keep_products(_: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if _is_kept(op) else CheckpointPolicy.PREFER_RECOMPUTE


class _Copying(TorchDispatchMode):
    """It hands the model a copy of each kept result, so that `x += bias` leaves the kept one as it was."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__.partition(".")[0]
        is_in_flight = name in COLLECTIVE_OPERATORS and name != "wait_tensor"
        return map_tensors(torch.clone, result) if _is_kept(func) and not is_in_flight else result


@contextlib.contextmanager
def _with_copies(keeping: Any) -> Iterator[None]:
    with keeping, _Copying():
        yield


def _contexts_with_copies() -> tuple[Any, Any]:
    keeping, replaying = create_selective_checkpoint_contexts(_keep_products)
    return _with_copies(keeping), replaying


def recompute(block: nn.Module, mode: str, method: str = "forward", edits_in_place: bool = True) -> None:
    """Drop the block's activations after forward: all of them (`full`), or the cheap ones (`selective`).

    Code that may change a product's result in place needs copies, unless compiling has removed such changes.
    """
    if mode == "none":
        return
    function, options = getattr(block, method), dict[str, Any](use_reentrant=False)
    if mode == "selective":
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, _keep_products)
    copying = options | {"context_fn": _contexts_with_copies}
    uncompiled = copying if mode == "selective" and edits_in_place else options

    def recomputing(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return function(*args, **kwargs)
        return checkpoint(
            function, *args, **options if torch.compiler.is_compiling() else uncompiled, **kwargs
        )

    recomputing.__code__ = _code_for(recomputing.__code__, f"{type(block).__name__}_{method}")
    setattr(block, method, recomputing)


@functools.cache
def _code_for(wrapper: CodeType, wrapped: str) -> CodeType:
    """`torch.compile` keeps its graphs, and its limit on them, by code object. Each method needs its own."""
    return wrapper.replace(co_name=f"recomputing_{wrapped}")
