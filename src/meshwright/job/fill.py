"""Giving a built model its values: from a checkpoint, from its source, or drawn from the seed."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from meshwright.checkpoint.schema import MODEL
from meshwright.checkpoint.store import Checkpoint
from meshwright.config import Config
from meshwright.errors import InputError, list_names
from meshwright.job.build import Model
from meshwright.job.quantize import fill_quantized
from meshwright.models.language.head import SCORE
from meshwright.models.language.provider import as_language_model
from meshwright.models.lora.names import TOKENS, initialize_adapter, is_adapter
from meshwright.models.provider import ModelProvider
from meshwright.runtime.fit import check_fit
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Shard
from meshwright.weights.load import fill


def fill_model(
    model: Model, seed: int, runtime: Runtime, have: Collection[str] = (), live_adapters: bool = False
) -> set[str]:
    """Load or draw every tensor but those that we `have`. Returns the names that this rank drew.

    With `live_adapters` no adapter starts at zero.
    """
    missing = [shard for shard in model.shards if shard.name not in have]
    with runtime.raise_on_all_ranks():
        for shard in missing:
            _raw(shard).fill_(_unset(shard))
        may_be_given = any(shard.trainable or is_adapter(shard.name) for shard in missing)
        given = fill(missing, model.given()) if may_be_given else set()
        wanted = [shard for shard in missing if not (is_adapter(shard.name) or shard.name in given)]
        loaded = {*given, *(model.provider.load(wanted, runtime) if wanted else ())}
        for shard in (shard for shard in missing if shard.name not in loaded):
            if is_adapter(shard.name):
                initialize_adapter(shard, seed, live_adapters)
            else:
                model.provider.initialize(shard, seed)
        _check_filled(missing, model.provider)
        if language := as_language_model(model.provider):
            fill_quantized(model.quantized, language, seed)
    model.weights.publish()
    return {shard.name for shard in missing if shard.name not in loaded}


def _unset(shard: Shard) -> float:
    """The marker for elements that are not filled yet: a value that no initialisation gives."""
    if shard.local.is_floating_point() or shard.local.is_complex():
        return torch.nan
    return torch.iinfo(_raw(shard).dtype).max - 2


def _raw(shard: Shard) -> torch.Tensor:
    """The shard's tensor, with booleans viewed as bytes, which have room for the marker."""
    return shard.local.view(torch.uint8) if shard.local.dtype == torch.bool else shard.local


def _check_filled(shards: Sequence[Shard], provider: ModelProvider) -> None:
    def is_unset(shard: Shard) -> bool:
        if not shard.local.numel():
            return False
        if shard.local.is_floating_point() or shard.local.is_complex():
            return bool(shard.local.isnan().any())
        return bool((_raw(shard) == _unset(shard)).all())

    if unset := [shard.name for shard in shards if is_unset(shard)]:
        raise InputError(
            f"{provider.describe()} left {list_names(unset)} uninitialised or NaN after the meta device; "
            "load or initialize must fill every parameter and buffer."
        )


def fill_rest(
    model: Model, seed: int, runtime: Runtime, have: set[str], checkpoint: Checkpoint | None
) -> None:
    """Fill what a checkpoint did not give. Frozen weights that are drawn again need that run's seed."""
    drawn = fill_model(model, seed, runtime, have)
    if checkpoint and checkpoint.trainer and not checkpoint.has_frozen:
        then = checkpoint.trainer.setting("train", "seed")
        lost = [name for name in drawn & model.shapes.keys() if not is_adapter(name) and name != SCORE]
        with runtime.raise_on_all_ranks():
            if lost and seed != then:
                raise InputError(
                    f"train.seed={seed} would draw other values for {list_names(lost, 3)}, which "
                    f"{checkpoint.folder} was trained with and does not hold; use {then}."
                )


def read_weights(model: Model, checkpoint: Checkpoint, exact: bool) -> set[str]:
    """Load a checkpoint's weights and return their names. Unless `exact`, it may lack the adapters.

    A reward model may then also start from the checkpoint of a causal one.
    """
    stored = checkpoint.under(MODEL)
    needed = model.shapes.keys() if checkpoint.has_frozen else model.trained if exact else set()
    optional = [name for name in model.shapes if name not in needed or (is_adapter(name) and not exact)]
    unused = [*model.weights.buffer_names, *left_out_patterns(model.provider)]
    language = as_language_model(model.provider)
    added, dropped = language.replaced if language and not exact else ([], [])
    check_fit(checkpoint.folder, stored, model.shapes, [*optional, *added], [*unused, *dropped])
    require_same_base(model.provider, checkpoint)
    if any(weight.name in stored for weight in model.quantized):
        raise InputError(
            f"model.quantize takes the frozen weights from model.source, and {checkpoint.folder} has its "
            "own; export it, and name the export as the source."
        )
    checkpoint.read_into(keyed([shard for shard in model.shards if shard.name in stored]))
    return set(stored)


def require_same_base(provider: ModelProvider, checkpoint: Checkpoint) -> None:
    """A checkpoint that leaves out the frozen weights needs the source that they came from."""
    state = checkpoint.trainer
    if state and not state.has_frozen and state.base != (ours := provider.identity().get("model.source")):
        raise InputError(
            f"{checkpoint.folder} holds only what was trained on top of {state.base}, not of {ours}."
        )


def require_same_scale(config: Config, checkpoint: Checkpoint) -> None:
    """Refuse to take a checkpoint's adapters under another `lora.alpha`."""
    then, was_stable = (
        checkpoint.run.identity.get("lora.alpha"),
        checkpoint.run.identity.get("lora.rslora", False),
    )
    if config.lora and then and was_stable != config.lora.rslora and not config.checkpoint.allow_changes:
        raise InputError(
            f"lora.rslora={config.lora.rslora} would rescale the adapters of {checkpoint.folder}."
        )
    if config.lora and then not in (None, config.lora.alpha) and not config.checkpoint.allow_changes:
        raise InputError(
            f"lora.alpha={config.lora.alpha:g} would rescale the adapters of {checkpoint.folder}; use "
            f"{then:g}, or set checkpoint.allow_changes=true to rescale them."
        )


def require_same_tokens(config: Config, checkpoint: Checkpoint) -> None:
    """A checkpoint holds the trained rows of tokens without their ids."""
    recorded = checkpoint.run.identity
    then = {*recorded.get("lora.train_tokens", ()), *range(*recorded.get("model.new_tokens") or (0,))}
    if then != {*config.trained_tokens} and any(name.endswith(TOKENS) for name in checkpoint.under(MODEL)):
        raise InputError(
            f"{checkpoint.folder} has trained the rows of other tokens than this job does. To change them, "
            "export its adapter, and name that as lora.init_from."
        )


def left_out_patterns(provider: ModelProvider) -> list[str]:
    """The first release built a source's towers, so its checkpoints hold them and their adapters."""
    language = as_language_model(provider)
    return [f"{module}.*" for module in language.left_out] if language else []


def keyed(shards: list[Shard]) -> list[Shard]:
    """A model's shards under their keys in a checkpoint."""
    return [replace(shard, name=MODEL + shard.name) for shard in shards]
