"""Choosing the layers that get adapters, and adapting the linear ones."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from meshwright.config.lora import ALL_LINEAR, LoraConfig
from meshwright.config.patterns import check_matched, matches
from meshwright.errors import InputError, list_names
from meshwright.models.lora.names import is_adapter
from meshwright.models.lora.stacks import adapt_stack, stacks_of
from meshwright.models.lora.tokens import added_logits, has_trained_rows, train_rows
from meshwright.parallel.tensor import add_bias, layer_product


class Adapted(nn.Module):
    """It is mixed into the class of a targeted layer. `layer_product` explains the last three members."""

    lora_A: nn.Linear
    lora_B: nn.Linear
    lora_dropout: nn.Module | None
    lora_scale: float
    weight: torch.Tensor
    lora_transposed: bool
    lora_is_plain: bool
    """Whether the layer's own `forward` is known to be only a product and a bias."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.lora_is_plain:
            return super().forward(x) + self.added_term(x)
        return add_bias(layer_product(self, x, self.weight.T if self.lora_transposed else self.weight), self)

    input_side, output_side = ("lora_A.weight",), ("lora_B.weight",)

    def added_term(self, x: torch.Tensor) -> torch.Tensor:
        x = x if self.lora_dropout is None else self.lora_dropout(x)
        return self.lora_B(self.lora_A(x) * self.lora_scale)


def add_adapters(module: nn.Module, config: LoraConfig, tokens: Sequence[int] = ()) -> list[str]:
    """Adapt the targeted layers of one stage and freeze all else but `also_train`. Return their names."""
    layers = targeted_layers(module, config)
    whole = trained_whole(module, config)
    trained = {id(weight) for name, weight in _weights(module).items() if _any_match(name, whole)}
    for weight in module.parameters():
        weight.requires_grad_(weight.requires_grad and id(weight) in trained)
    for layer in layers.values():
        base = layer.get_parameter("weight")
        outputs, inputs = reversed(base.shape) if is_transposed(layer) else base.shape
        layer.__class__ = _adapted_class(type(layer))  # type: ignore[arg-type]
        assert isinstance(layer, Adapted)
        layer.lora_A = nn.Linear(inputs, config.rank, bias=False, device=base.device, dtype=base.dtype)
        layer.lora_B = nn.Linear(config.rank, outputs, bias=False, device=base.device, dtype=base.dtype)
        layer.lora_scale = config.scale
        layer.lora_dropout = nn.Dropout(config.dropout).train(layer.training) if config.dropout else None
    for name in targeted_stacks(module, config):
        path, _, stack = name.rpartition(".")
        adapt_stack(module.get_submodule(path), stack, config.rank, config.scale)
    if tokens:
        _train_tokens(module, tokens)
    for block in module.modules():
        if isinstance(block, nn.TransformerEncoderLayer):
            # Without a hook, it evaluates on a fast path that reads the weights and skips the adapters.
            block.register_forward_pre_hook(lambda *_: None)
    return list(layers)


def _train_tokens(module: Any, ids: Sequence[int]) -> None:
    """An output layer that is tied to the embedding finds that in `token_table`."""
    if not hasattr(module, "get_input_embeddings"):
        raise InputError("lora.train_tokens needs a [model], and not a model of your own.")
    table, layer = module.get_input_embeddings(), module.get_output_embeddings()
    layer = None if layer is None or layer.weight is None else layer
    is_tied = table is not None and layer is not None and layer.weight is table.weight
    for holder in (table, None if is_tied else layer):
        if holder is not None and not holder.weight.requires_grad:
            if max(ids) >= len(holder.weight):
                raise InputError(
                    f"lora.train_tokens holds {max(ids)}, outside the model's {len(holder.weight)} ids."
                )
            train_rows(holder, ids)
    if layer is not None and has_trained_rows(holder := table if is_tied else layer):
        vars(layer)["token_table"] = holder  # Not as a child.
        layer.register_forward_hook(lambda _, inputs, logits: added_logits(holder, inputs[0], logits))


def trained_whole(module: nn.Module, config: LoraConfig) -> list[str]:
    """The patterns of `also_train`, and of the weights that the model names in `always_trained`."""
    return [*config.also_train, *getattr(module, "always_trained", ())]


def check_patterns(config: LoraConfig, whole_model: nn.Module) -> None:
    """Refuse a pattern that matches nothing, or that names a layer which cannot take an adapter."""
    usable, stacks = _usable_layers(whole_model), targeted_stacks(whole_model, config)
    if not usable:
        raise InputError("lora.targets: the model has no linear layer that can take an adapter.")
    layers = {name.rpartition(".")[0] for name in _weights(whole_model) if not is_adapter(name)}
    for pattern in config.patterns:
        selected = [*usable, *(stacks if "experts" in pattern.split(".") else ())]
        if pattern != ALL_LINEAR and not any(matches(name, pattern) for name in selected):
            found = [name for name in layers if matches(name, pattern)]
            cause = (
                f"matches only {list_names(found, 3)}, which cannot take" if found else "matches nothing for"
            )
            kinds = list_names(
                {name.rpartition(".")[2] for name in usable}
                | {"experts" for _ in _usable_stacks(whole_model)}
            )
            raise InputError(
                f"lora.targets: {pattern!r} {cause} an adapter; the layers that can are {kinds}."
            )
    if config.dropout and not targeted_layers(whole_model, config):
        raise InputError("lora.dropout would have no effect on the adapters of experts; leave it out.")
    check_matched("lora.also_train", config.also_train, _weights(whole_model))


def targeted_layers(module: nn.Module, config: LoraConfig) -> dict[str, nn.Module]:
    head = module.get_output_embeddings() if hasattr(module, "get_output_embeddings") else None  # type: ignore[operator]
    layers = _usable_layers(module).items()
    return {
        name: layer for name, layer in layers if config.adapts_layer(name, layer is head or name == "lm_head")
    }


def targeted_stacks(module: nn.Module, config: LoraConfig) -> list[str]:
    return list(filter(config.adapts_stack, _usable_stacks(module)))


def _usable_stacks(module: nn.Module) -> list[str]:
    """Experts whose `forward` applies adapters say so in `runs_adapters`."""
    owners = [
        (name, owner) for name, owner in module.named_modules() if getattr(owner, "runs_adapters", False)
    ]
    return [f"{name}.{stack}" for name, owner in owners for stack in stacks_of(owner)]


def is_transposed(layer: nn.Module) -> bool:
    """Transformers' Conv1D is a linear layer that keeps its weight as [inputs, outputs]."""
    return any(kind.__name__ == "Conv1D" for kind in type(layer).__mro__)


def _any_match(name: str, patterns: Iterable[str]) -> bool:
    return any(matches(name, pattern) for pattern in patterns)


def _weights(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(remove_duplicate=False))


def never_called(module: nn.Module) -> list[nn.Module | None]:
    """The layers whose weights a kernel reads directly, in Mamba's mixers and in torch's attention."""
    return [
        getattr(owner, name, None)
        for owner in module.modules()
        if isinstance(owner, nn.MultiheadAttention)
        or (type(owner).__name__.endswith("Mixer") and hasattr(owner, "A_log"))
        for name in ("out_proj", "dt_proj")
    ]


def _usable_layers(module: nn.Module) -> dict[str, nn.Module]:
    """The layers that can take an adapter. A model can limit them with the patterns in `adaptable`."""
    patterns = getattr(module, "adaptable", ["*"])
    uncalled = never_called(module)
    return {
        name: layer
        for name, layer in module.named_modules()
        if (isinstance(layer, nn.Linear) or is_transposed(layer))
        and _any_match(name, patterns)
        and layer not in uncalled
        and layer.weight is not None
        and f"{name}.weight" not in getattr(module, "always_trained", ())
        and not is_adapter(f"{name}.weight")
    }


@functools.cache
def _adapted_class(base: type[nn.Module]) -> type[Adapted]:
    transposed = base.__name__ == "Conv1D"
    traits = {"lora_transposed": transposed, "lora_is_plain": transposed or base.forward is nn.Linear.forward}
    return type(f"Adapted{base.__name__}", (Adapted, base), traits)
