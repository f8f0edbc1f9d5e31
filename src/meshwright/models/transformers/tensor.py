"""The linear layers and the vocabulary of a Transformers model: their kernels, and their split over tp."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from meshwright.config.batches import share
from meshwright.models.lora.layers import is_transposed, never_called
from meshwright.models.lora.names import is_adapter
from meshwright.parallel.blocks import repeated_blocks
from meshwright.parallel.collectives import sum_over
from meshwright.parallel.splits import split_parameter, splits_of
from meshwright.parallel.tensor import add_bias, gather_rows, layer_product
from meshwright.runtime.mesh import Axis

Style = Literal["columns", "rows", "gathered"]
"""Layers split by `columns` feed one split by `rows`. A `gathered` layer's output is joined again at once."""
Linear = Callable[[Tensor, Tensor], Tensor]


class Projection(nn.Module):
    """It is mixed into the class of a linear layer, so that all layers share one compiled graph."""

    weight: Tensor
    product: Linear
    transposed: bool
    outputs: int
    style: Style | None = None
    tp = Axis()

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
        out = layer_product(self, rows, self.weight.T if self.transposed else self.weight, self.product)
        out = add_bias(sum_over(out, self.tp) if self.style == "rows" else out, self)
        if self.style == "gathered":
            out = gather_rows(out.T, self.outputs, self.tp).T.contiguous()
        return out.view(*x.shape[:-1], out.shape[-1])

    def cuts(self, style: Style) -> dict[str, int]:
        """The weights that this style splits, each with its dim."""
        if style == "rows":
            return {"weight": int(not self.transposed)} | dict.fromkeys(getattr(self, "input_side", ()), 1)
        by_output = [*getattr(self, "output_side", ()), *["bias"] * (self.bias is not None)]
        return {"weight": int(self.transposed)} | dict.fromkeys(by_output, 0)


def projections(model: nn.Module) -> dict[str, Any]:
    """The blocks' layers that are a product and a bias, apart from an adapter."""
    inside = {module for block in repeated_blocks(model) for module in block.modules()}
    inside -= set(never_called(model))
    return {
        name: layer
        for name, layer in model.named_modules()
        if layer in inside and _is_plain(layer) and not is_adapter(f"{name}.weight")
    }


def _is_plain(layer: nn.Module) -> bool:
    is_linear = isinstance(layer, Projection) or type(layer).forward is nn.Linear.forward
    return is_linear or is_transposed(layer) or getattr(layer, "lora_is_plain", False)


def make_projection(layer: Any, product: Linear) -> None:
    layer.__class__ = mixed(Projection, layer.__class__)
    layer.product, layer.transposed = product, is_transposed(layer)
    layer.outputs = layer.weight.shape[layer.transposed]


def split_layers(model: nn.Module, styles: Mapping[str, Style], tp: Axis) -> None:
    for name, style in styles.items():
        layer: Any = model.get_submodule(name)
        if style != "gathered" or layer.outputs >= tp.size:
            for weight, dim in layer.cuts(style).items():
                split_parameter(layer, weight, dim, tp)
            layer.style, layer.tp = style, tp
        if style == "rows":  # `attend` reads this, if the layer ends an attention module.
            model.get_submodule(name.rpartition(".")[0]).head_share = tp  # type: ignore[assignment]


class SplitEmbedding(nn.Module):
    """It is mixed into the class of an embedding, whose own `forward` may scale what it looks up."""

    mine: range
    tp: Axis

    def forward(self, ids: Tensor) -> Tensor:
        is_foreign = (ids < self.mine.start) | (ids >= self.mine.stop)
        found = super().forward((ids - self.mine.start).masked_fill(is_foreign, 0))
        return sum_over(found.masked_fill(is_foreign[..., None], 0), self.tp)


def can_split_vocabulary(model: Any) -> bool:
    """Whether the embedding and the output layer are of the usual kinds, and tied to nothing else."""
    table, layer = model.get_input_embeddings(), model.get_output_embeddings()
    if not (isinstance(table, nn.Embedding) and type(layer) is nn.Linear):
        return False
    weights = [weight for _, weight in model.named_parameters(remove_duplicate=False)]
    return sum(weight is table.weight or weight is layer.weight for weight in weights) == (
        1 if layer.weight is None else 2
    )


def split_vocabulary(model: Any, tp: Axis) -> None:
    """The output layer's bias stays whole, since other modules may hold it too."""
    table, layer = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied, mine = table.weight is layer.weight, share(len(table.weight), tp.size, tp.rank)
    split_parameter(table, "weight", 0, tp)
    if is_tied:
        layer.weight, splits_of(layer)["weight"] = table.weight, splits_of(table)["weight"]
    elif layer.weight is not None:
        split_parameter(layer, "weight", 0, tp)
    table.__class__ = mixed(SplitEmbedding, table.__class__)
    table.mine, table.tp = mine, tp
    table.padding_idx = pad - mine.start if (pad := table.padding_idx) is not None and pad in mine else None


class AbsentEmbedding(nn.Module):
    """The embedding on a later stage, whose blocks get their input from the stage before."""

    zeros: Callable[[], Tensor]

    @property
    def weight(self) -> Tensor:
        """Models read its device and its shape."""
        return self.zeros()

    def forward(self, ids: Tensor) -> Tensor:
        return self.zeros()[0].expand(*ids.shape, -1).clone()


def remove_embedding(table: Any, device: torch.device, dtype: torch.dtype) -> None:
    shape = table.num_embeddings, table.embedding_dim
    del table.weight
    table.lora_tokens = None
    table.__class__ = mixed(AbsentEmbedding, table.__class__)
    table.zeros = lambda: torch.zeros((), device=device, dtype=dtype).expand(shape)


@functools.cache
def mixed(mixin: type, base: type) -> Any:
    return type(base.__name__, (mixin, base), {})
