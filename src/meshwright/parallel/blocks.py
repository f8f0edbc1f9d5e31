"""A model's repeated blocks: finding them, recomputing them and compiling them.

Both wrap a block's `forward` in place, so that no wrapper appears in a name.
"""

import functools
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from meshwright.parallel.splits import holds_experts
from meshwright.runtime.private import mark_rows_dynamic

# Costly to run again. `topk` is kept so that backward sees the routing that forward chose.
_KEPT = (
    "mm",
    "addmm",
    "matmul",
    "_grouped_mm",
    "grouped",
    "attention",
    "_varlen_attn",
    "topk",
    "convolution",
)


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


def around_experts(block: nn.Module) -> list[nn.Module]:
    """The largest parts of a block that do not enclose its experts, and the experts themselves."""
    if holds_experts(block) or not any(map(holds_experts, block.modules())):
        return [block]
    return [part for child in block.children() for part in around_experts(child)]


def recompute_and_compile(block: nn.Module, mode: str, compiled: bool, experts_are_spread: bool) -> None:
    """Exchanging tokens and gathering experts cannot be traced, so spread experts are compiled in parts."""
    parts = around_experts(block) if experts_are_spread else [block]
    recomputes_last = mode == "full" and len(parts) > 1
    if not recomputes_last:
        recompute(block, mode)
    for part in parts if compiled else ():
        compile_block(part)
    if recomputes_last:
        recompute(block, mode)


def _keep_products(_: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    name = op.__name__.partition(".")[0]
    kept = name in _KEPT or name.startswith("_scaled_dot_product")
    return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE


def recompute(block: nn.Module, mode: str) -> None:
    """Drop the block's activations after forward: all of them (`full`), or the cheap ones (`selective`)."""
    if mode == "none":
        return
    if mode == "selective" and len(parts := around_experts(block)) > 1:
        # It replays operators by count, and the FSDP unit of the experts runs others the second time.
        for part in parts:
            recompute(part, mode)
        return
    forward, options = block.forward, dict[str, Any](use_reentrant=False)
    if mode == "selective":
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, _keep_products)

    def recomputing(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, **options, **kwargs)

    block.forward = recomputing


def compile_block(block: nn.Module) -> None:
    """Blocks of one class share one compiled graph, so compile time does not grow with depth."""
    compiled = torch.compile(block.forward)

    def forward(*args: Any, **kwargs: Any) -> Any:
        mark_rows_dynamic((args, kwargs))  # Micro-batches differ in rows, tokens and documents.
        return compiled(*args, **kwargs)

    block.forward = forward
