"""A model's repeated blocks: finding them, recomputing them and compiling them.

Both wrap a block's methods in place, so that no wrapper appears in a name.
"""

import functools
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from meshwright.kernels import attention, products
from meshwright.kernels.compiling import compile_function
from meshwright.parallel.splits import holds_experts
from meshwright.runtime.mesh import Mesh
from meshwright.runtime.private import COLLECTIVE_OPERATORS

# What `selective` does not run again. `topk` is among them so that backward sees the routing of forward.
KEPT_OPERATORS = frozenset({*products.OPERATORS, *attention.OPERATORS, *COLLECTIVE_OPERATORS, "topk"})
Part = tuple[nn.Module, str]
"""A method of a module."""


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
            recompute(module, mode, method)
        if compiled:
            setattr(module, method, compile_function(getattr(module, method), mesh.sequence.size > 1))
    if recomputes_whole:
        recompute(block, mode)


def _keep_products(_: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    name = op.__name__.partition(".")[0]
    kept = name in KEPT_OPERATORS or name.startswith("_scaled_dot_product")
    return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE


def recompute(block: nn.Module, mode: str, method: str = "forward") -> None:
    """Drop the block's activations after forward: all of them (`full`), or the cheap ones (`selective`)."""
    if mode == "none":
        return
    function, options = getattr(block, method), dict[str, Any](use_reentrant=False)
    if mode == "selective":
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, _keep_products)

    def recomputing(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return function(*args, **kwargs)
        return checkpoint(function, *args, **options, **kwargs)

    recomputing.__code__ = _code_for(recomputing.__code__, f"{type(block).__name__}_{method}")
    setattr(block, method, recomputing)


@functools.cache
def _code_for(wrapper: CodeType, wrapped: str) -> CodeType:
    """`torch.compile` keeps its graphs, and its limit on them, by code object. Each method needs its own."""
    return wrapper.replace(co_name=f"recomputing_{wrapped}")
