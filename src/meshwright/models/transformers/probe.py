"""Finding out how a Transformers model behaves, by running its first blocks on a few tokens."""

import inspect
import math
from typing import Any, NamedTuple

import torch
from torch import nn

from meshwright.models.transformers.model import Reached
from meshwright.models.transformers.weights import initial_tensor


class Traits(NamedTuple):
    is_causal: bool = True
    keeps_documents_apart: bool = False
    """Many models do not: they ignore position ids, or carry a recurrent state across the boundary."""
    has_plain_head: bool = False


@torch.no_grad()
def probe(model: Any) -> Traits:
    """`model` is on the meta device, and is used up."""
    _give_cheap_weights(model.eval())
    blocks, last = _blocks(model)

    def hidden(*documents: list[int]) -> torch.Tensor:
        inputs = {"input_ids": torch.tensor([[token for document in documents for token in document]])}
        if "position_ids" in inspect.signature(model.forward).parameters:
            inputs["position_ids"] = torch.cat([torch.arange(len(document)) for document in documents])[None]
        try:
            with (blocks[last] if blocks else model).register_forward_hook(_stop):
                return model(**inputs, use_cache=False).logits[0]
        except Reached as reached:
            return reached.args[0].movedim(reached.args[0].shape.index(inputs["input_ids"].numel()), 0)

    size = model.config.get_text_config().vocab_size
    ids = [(size // 2 + offset) % size for offset in range(18)]  # Special tokens lie at either end.
    first, second, other = ids[:6], ids[6:13], ids[11:]
    try:
        alone, changed, packed = hidden(second), hidden(second[:3] + other[3:]), hidden(first, second)
    except Exception:  # Some models run only on an accelerator. The defaults are right for any causal one.
        return Traits()
    del blocks[last + 1 :]
    return Traits(
        is_causal=not _distance(alone[:3], changed[:3]) > 1e-3,
        keeps_documents_apart=_distance(packed[len(first) :], alone) < 1e-4,
        has_plain_head=_has_plain_head(model, torch.tensor([second]), size),
    )


def _has_plain_head(model: Any, ids: torch.Tensor, vocab_size: int) -> bool:
    """Whether a ramp that the output layer returns reaches the model's caller unchanged."""
    ramp, shapes = torch.linspace(-1e3, 1e3, vocab_size).expand(*ids.shape, -1), []

    def forward(hidden: torch.Tensor) -> torch.Tensor:
        shapes.append(hidden.shape[:-1])
        return ramp.clone()

    try:
        model.get_output_embeddings().forward = forward
        return torch.equal(model(input_ids=ids, use_cache=False).logits, ramp) and shapes == [ids.shape]
    except Exception:  # It has no output layer, or needs the blocks that were cut off.
        return False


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


def _blocks(model: Any) -> tuple[nn.ModuleList, int]:
    """The model's blocks, and the index of the one by which every kind has run; at least the second."""
    lists = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        return nn.ModuleList(), 0
    blocks = max(lists, key=lambda blocks: len(list(blocks.parameters())))
    types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    kinds = [(*types[n : n + 1], *dict(block.named_parameters())) for n, block in enumerate(blocks)]
    return blocks, max(min(1, len(blocks) - 1), *map(kinds.index, kinds))


def _stop(module: nn.Module, inputs: Any, output: Any) -> None:
    raise Reached(output if isinstance(output, torch.Tensor) else output[0])


def _distance(a: torch.Tensor, b: torch.Tensor) -> float:
    return float((a - b).norm() / b.norm())
