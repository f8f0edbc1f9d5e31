"""Building this rank's part of the model, in the one order that works."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from meshwright.config import Config
from meshwright.config.job import OptimizerConfig
from meshwright.config.patterns import check_matched, matches
from meshwright.errors import InputError, list_names
from meshwright.job.adapter_weights import adapter_tensors
from meshwright.job.quantize import Quantized, frozen_projections, pack_stage, quantized_among
from meshwright.job.resolve import Resolved
from meshwright.kernels.compiling import compiles
from meshwright.models.lora import layers as lora
from meshwright.models.provider import ModelProvider, Stage
from meshwright.parallel.blocks import recompute_and_compile
from meshwright.parallel.fsdp import shard_stage
from meshwright.parallel.parameters import Weights
from meshwright.parallel.precision import keep_statistics_exact
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Shard
from meshwright.weights.mappers import Tensors


@dataclass(frozen=True)
class Model:
    provider: ModelProvider
    stages: dict[int, nn.Module]
    """This rank's stages, by their index in the pipeline."""
    weights: Weights
    shapes: dict[str, tuple[int, ...]]
    """Every parameter of the whole model."""
    trained: set[str]
    forward_flops: float
    flops_per_token: float
    """Those of forward alone, and with backward."""
    compiled: bool
    shards: list[Shard]
    """This rank's parameters and buffers, but for the `quantized` ones."""
    quantized: list[Quantized]
    build_stage: Callable[[Stage], nn.Module]
    given: Callable[[], Tensors]
    """It opens the tensors of `lora.init_from`."""

    def all_shards(self) -> list[Shard]:
        """For reading: the `shards`, and a copy of each quantised weight's values."""
        return [*self.shards, *(weight.unpacked() for weight in self.quantized)]


def without_masters(config: Config) -> Config:
    """The config for a model that is only run forward, and so needs no float32 copy of its weights."""
    return config.model_copy(update={"optimizer": OptimizerConfig(fp32_main_params=False)})


def whole_model(config: Config, provider: ModelProvider, runtime: Runtime) -> nn.Module:
    """The unsplit model on the meta device, with the job's name patterns checked against it."""
    with torch.device("meta"):
        whole = provider.build(Stage(), runtime)
    if config.lora is not None:
        lora.check_patterns(config.lora, whole)
    _adapt(whole, config)
    weights = dict(whole.named_parameters(remove_duplicate=False))
    trained = [name for name, weight in weights.items() if weight.requires_grad]
    check_matched("model.freeze", config.model.freeze, weights)
    check_matched("optimizer.groups", [group.match for group in config.optimizer.groups], trained)
    if not trained:
        raise InputError("Every weight of the model is frozen; there is nothing to train.")
    return whole


def build_model(resolved: Resolved, runtime: Runtime) -> Model:
    """Build this rank's stages, with storage and no values yet. It is a collective call."""
    config, provider, layout = resolved.config, resolved.provider, runtime.layout
    whole = whole_model(config, provider, runtime)
    flops = provider.flops_per_token(config.data.seq_len) or 6 * sum(p.numel() for p in whole.parameters())
    both = flops * (2 / 3 if config.lora else 1)  # Frozen weights need no gradient.
    compiled = compiles(config.train.compile, runtime.device)
    stages, build = {}, partial(_build_stage, resolved=resolved, runtime=runtime, compiled=compiled)
    for index in range(layout.stage_count):
        if layout.rank_of_stage(index) == runtime.mesh.pp.rank:
            with runtime.raise_on_all_ranks():
                stages[index] = build(Stage(index, layout.stage_count))
    weights = Weights(
        list(stages.values()), runtime, config.optimizer.fp32_main_params, config.optimizer.offload
    )
    shapes = {name: tuple(weight.shape) for name, weight in whole.named_parameters()}
    trained = {name for name, weight in whole.named_parameters() if weight.requires_grad}
    quantized = list(quantized_among(weights.parameters, shapes))
    parameters = [shard for shard in weights.parameters if all(shard is not q.packed for q in quantized)]
    _check_stages(shapes, [*parameters, *quantized], runtime)
    adapter, language = resolved.adapter, resolved.language
    given = partial(adapter_tensors, adapter, whole, language) if adapter and language else dict
    shards = [*parameters, *weights.buffers]
    return Model(
        provider, stages, weights, shapes, trained, flops / 3, both, compiled, shards, quantized, build, given
    )


def _build_stage(stage: Stage, resolved: Resolved, runtime: Runtime, compiled: bool) -> nn.Module:
    config, provider = resolved.config, resolved.provider
    with torch.device("meta"):
        module = provider.build(stage, runtime)
        _adapt(module, config)
        provider.parallelize(module, runtime)
    if config.model.quantize and resolved.language:
        pack_stage(module, frozen_projections(resolved.language, module), runtime)
    for part in () if resolved.dropout else module.modules():
        _turn_off_dropout(part)
    blocks = provider.blocks(module)
    if not blocks and stage.count == 1 and (config.train.recompute != "none" or config.train.compile is True):
        raise InputError("train.recompute and train.compile work on repeated blocks, and the model has none.")
    if runtime.dtype != torch.float32:
        keep_statistics_exact(module)
    for block in blocks:
        recompute_and_compile(block, config.train.recompute, compiled, runtime.mesh)
    _set_dtypes(module, config.optimizer.fp32_main_params and not config.optimizer.offload, runtime.dtype)
    shard_stage(module, blocks, runtime)
    _allocate(module, runtime)
    return module


def _adapt(module: nn.Module, config: Config) -> None:
    if config.lora is not None:
        lora.add_adapters(module, config.lora, config.trained_tokens)
    for name, weight in module.named_parameters(remove_duplicate=False):
        if any(matches(name, pattern) for pattern in config.model.freeze):
            weight.requires_grad_(False)


def _turn_off_dropout(module: nn.Module) -> None:
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        module.dropout = 0.0
    elif "Dropout" in type(module).__name__ and hasattr(module, "p"):
        module.p = 0.0  # type: ignore[assignment]


def _set_dtypes(module: nn.Module, masters: bool, dtype: torch.dtype) -> None:
    for weight in module.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(torch.float32 if masters and weight.requires_grad else dtype)


def _allocate(module: nn.Module, runtime: Runtime) -> None:
    """Call `to_empty`, and tie again the weights outside FSDP, which it unties."""
    slots = [
        (owner, name, tensor)
        for owner in module.modules()
        for name, tensor in (
            *owner.named_parameters(recurse=False, remove_duplicate=False),
            *owner.named_buffers(recurse=False, remove_duplicate=False),
        )
        if not isinstance(tensor, DTensor)
    ]
    for _, _, tensor in slots:  # FSDP casts its shards as it gathers them. These are stored as computed.
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
            tensor.data = tensor.data.to(runtime.dtype)
    module.to_empty(device=runtime.device)
    first: dict[torch.Tensor, torch.Tensor] = {}
    for owner, name, tensor in slots:
        setattr(owner, name, first.setdefault(tensor, getattr(owner, name)))


def _check_stages(
    shapes: dict[str, tuple[int, ...]], weights: list[Shard | Quantized], runtime: Runtime
) -> None:
    """The stages together must be the unsplit model, or checkpoints would depend on the layout."""
    held = runtime.all_gather_objects({shard.name: shard.shape for shard in weights}, "pp")
    found = {entry for stage in held for entry in stage.items()}
    # Under `plan --trace` the other stages do not exist, so nothing can be called missing.
    missing = shapes.items() - found if len(held) == runtime.mesh.pp.size else set()
    if odd := {name for name, _ in (found - shapes.items()) | missing}:
        raise InputError(
            f"The split model differs from the whole one in {list_names(odd)}. Stages must keep the whole "
            "model's names, a tied weight under its first one, and be cut only by the split helpers."
        )
