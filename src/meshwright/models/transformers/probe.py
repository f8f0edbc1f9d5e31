"""Finding out whether a Transformers model keeps packed documents apart, by running its first blocks.

Many do not: they ignore position ids, or carry a recurrent state across the boundary.
"""

import inspect
import math
from typing import Any

import torch
from torch import nn

from meshwright.errors import InputError
from meshwright.models.transformers.weights import initial_tensor


class _Reached(Exception):
    """Ends the forward pass, with a block's output."""


@torch.no_grad()
def keeps_documents_apart(model: Any) -> bool:
    """`model` is on the meta device, and is used up. One that sees later tokens is refused."""
    _give_cheap_weights(model.eval())
    _last_new_block(model).register_forward_hook(_stop)

    def hidden(*documents: list[int]) -> torch.Tensor:
        inputs = {"input_ids": torch.tensor([[token for document in documents for token in document]])}
        if "position_ids" in inspect.signature(model.forward).parameters:
            inputs["position_ids"] = torch.cat([torch.arange(len(document)) for document in documents])[None]
        try:
            return model(**inputs, use_cache=False).logits[0]
        except _Reached as reached:
            return reached.args[0].movedim(reached.args[0].shape.index(inputs["input_ids"].numel()), 0)

    size = model.config.get_text_config().vocab_size
    ids = [(size // 2 + offset) % size for offset in range(18)]  # Special tokens lie at either end.
    first, second, other = ids[:6], ids[6:13], ids[11:]
    try:
        alone, changed, packed = hidden(second), hidden(second[:3] + other[3:]), hidden(first, second)
    except Exception:  # Some models run only on an accelerator. Not packing is always right.
        return False
    if _distance(alone[:3], changed[:3]) > 1e-3:
        raise InputError(
            f"{type(model).__name__} lets a token see later ones with this config, so it cannot be trained "
            "as a causal language model. An encoder needs model.config.is_decoder=true."
        )
    return _distance(packed[len(first) :], alone) < 1e-4


def _give_cheap_weights(model: nn.Module) -> None:
    """Random weights of the real shapes, each a view of about one row and one column of numbers."""
    buffers = {
        name: initial_tensor(model, name, 0) for name, _ in model.named_buffers(remove_duplicate=False)
    }
    generator = torch.Generator().manual_seed(0)
    for prefix, module in model.named_modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            pool = torch.randn(sum(weight.shape) + 1, generator=generator)
            pool = pool / math.sqrt(weight.shape[-1]) if weight.ndim > 1 else 0.5 + pool / 10
            setattr(module, name, nn.Parameter(pool.as_strided(weight.shape, [1] * weight.ndim)))
        for name, _ in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, buffers[f"{prefix}.{name}".lstrip(".")])


def _last_new_block(model: Any) -> nn.Module:
    """The first block by which every kind of block has run, and at least two blocks if there are two."""
    lists = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        return model
    blocks = max(lists, key=lambda blocks: len(list(blocks.parameters())))
    types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    kinds = [(*types[n : n + 1], *dict(block.named_parameters())) for n, block in enumerate(blocks)]
    return blocks[max(min(1, len(blocks) - 1), *map(kinds.index, kinds))]


def _stop(module: nn.Module, inputs: Any, output: Any) -> None:
    raise _Reached(output if isinstance(output, torch.Tensor) else output[0])


def _distance(a: torch.Tensor, b: torch.Tensor) -> float:
    return float((a - b).norm() / b.norm())
