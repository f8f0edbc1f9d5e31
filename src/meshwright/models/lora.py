"""Low-rank adapters (Hu et al., 2021), added in place so that every weight keeps its name."""

import functools
from collections.abc import Iterable

import torch
from torch import nn

from meshwright.config.lora import LoraConfig
from meshwright.config.patterns import check_matched, matches
from meshwright.errors import InputError, list_names
from meshwright.models.init import init_normal
from meshwright.parallel.tensor import add_bias, layer_product
from meshwright.runtime.shards import Box, Shard
from meshwright.weights.lazy import LazyTensor
from meshwright.weights.load import tied_names
from meshwright.weights.mappers import Tensors

DOWN, UP = ".lora_A.weight", ".lora_B.weight"


class Adapted(nn.Module):
    """It is mixed into the class of a targeted layer. `layer_product` explains the last three members."""

    lora_A: nn.Linear
    lora_B: nn.Linear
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
        return self.lora_B(self.lora_A(x) * self.lora_scale)


def add_adapters(module: nn.Module, config: LoraConfig) -> list[str]:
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
    for block in module.modules():
        if isinstance(block, nn.TransformerEncoderLayer):
            # Without a hook, it evaluates on a fast path that reads the weights and skips the adapters.
            block.register_forward_pre_hook(lambda *_: None)
    return list(layers)


def trained_whole(module: nn.Module, config: LoraConfig) -> list[str]:
    """The patterns of `also_train`, and of the weights that the model names in `always_trained`."""
    return [*config.also_train, *getattr(module, "always_trained", ())]


def check_patterns(config: LoraConfig, whole_model: nn.Module) -> None:
    """Refuse a pattern that matches nothing, or that names a layer which cannot take an adapter."""
    usable = _usable_layers(whole_model)
    if not usable:
        raise InputError("lora.targets: the model has no linear layer that can take an adapter.")
    layers = {name.rpartition(".")[0] for name in _weights(whole_model) if not is_adapter(name)}
    for pattern in [] if config.targets == "all-linear" else config.targets:
        if not any(matches(name, pattern) for name in usable):
            found = [name for name in layers if matches(name, pattern)]
            cause = (
                f"matches only {list_names(found, 3)}, which cannot take" if found else "matches nothing for"
            )
            kinds = list_names({name.rpartition(".")[2] for name in usable})
            raise InputError(
                f"lora.targets: {pattern!r} {cause} an adapter; the layers that can are {kinds}."
            )
    check_matched("lora.also_train", config.also_train, _weights(whole_model))


def targeted_layers(module: nn.Module, config: LoraConfig) -> dict[str, nn.Module]:
    layers = _usable_layers(module)
    if config.targets != "all-linear":
        return {name: layer for name, layer in layers.items() if _any_match(name, config.targets)}
    head = module.get_output_embeddings() if hasattr(module, "get_output_embeddings") else None  # type: ignore[operator]
    return {name: layer for name, layer in layers.items() if layer is not head and name != "lm_head"}


def is_adapter(name: str) -> bool:
    return name.endswith((DOWN, UP))


def is_transposed(layer: nn.Module) -> bool:
    """Transformers' Conv1D is a linear layer that keeps its weight as [inputs, outputs]."""
    return any(kind.__name__ == "Conv1D" for kind in type(layer).__mro__)


def initialize_adapter(shard: Shard, seed: int, nonzero: bool = False) -> None:
    """Draw an adapter. `lora_B` is zero, and so `lora_A` gets no first gradient, unless `nonzero`."""
    if shard.name.endswith(UP) and not nonzero:
        shard.local.zero_()
    else:  # For `lora_A`, the variance that PEFT draws with.
        init_normal(shard, seed, (3 * shard.shape[1]) ** -0.5 if shard.name.endswith(DOWN) else 0.02)


def merge_adapters(tensors: Tensors, model: nn.Module) -> dict[str, LazyTensor]:
    """The tensors of an adapted model as those of a plain one that computes the same, in float32."""
    merged = {name: tensor for name, tensor in tensors.items() if not is_adapter(name)}
    tied = {name for pair in tied_names(model).items() for name in pair}

    def read(name: str, layer: Adapted, box: Box) -> torch.Tensor:
        delta = tensors[name + UP].whole().float() @ tensors[name + DOWN].whole().float() * layer.lora_scale
        return tensors[f"{name}.weight"].read(box) + (delta.T if is_transposed(layer) else delta)[box.slices]

    for name, layer in model.named_modules():
        if isinstance(layer, Adapted):
            key = f"{name}.weight"
            if key in tied:
                raise InputError(
                    f"{key} is tied to another weight, which merging its adapter would change too."
                )
            merged[key] = LazyTensor(merged[key].shape, torch.float32, functools.partial(read, name, layer))
    return merged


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
