"""Continuing a PEFT adapter: the settings that `lora.init_from` stands for."""

import logging
from typing import Any

import torch

from meshwright.config import Config
from meshwright.errors import InputError, list_names
from meshwright.models.language.provider import LanguageModelProvider
from meshwright.models.lora.layers import targeted_layers, targeted_stacks
from meshwright.models.lora.names import DOWN
from meshwright.models.lora.peft import PREFIX
from meshwright.models.lora.stacks import stacks_of
from meshwright.models.provider import Stage
from meshwright.runtime.session import alone_on_cpu
from meshwright.weights.adapter import Adapter, open_adapter
from meshwright.weights.files import open_tensors

logger = logging.getLogger(__name__)


def with_adapter(config: Config, revision: str | None) -> tuple[Config, Adapter | None]:
    """Open the job's adapter, and write into the job its rank, its scale, its base and its tokenizer."""
    assert config.lora is not None and config.lora.init_from is not None
    adapter = open_adapter(config.lora.init_from, revision)
    source, theirs = adapter.source, adapter.source.config
    ids = theirs.get("trainable_token_indices") or []
    ids = [id for some in ids.values() for id in some] if isinstance(ids, dict) else ids
    settings = {"rank": theirs.get("r", 8), "alpha": theirs.get("lora_alpha", 8)}
    config = _agreeing(config, settings | {"rslora": bool(theirs.get("use_rslora"))}).replace(
        lora={
            "init_from": source.name,
            "revision": source.revision,
            "train_tokens": sorted({*ids, *config.lora.train_tokens}),
        }
    )
    if config.model.source is None:
        if not (base := theirs.get("base_model_name_or_path")):
            raise InputError(f"lora.init_from={source.name!r} names no base model; give model.source.")
        config = config.replace(
            model={"source": base, "revision": config.model.revision or theirs.get("revision")}
        )
    if config.data.tokenizer is None and source.has_tokenizer:
        config = config.replace(data={"tokenizer": source.name})
    keys = open_tensors([adapter.weights])
    if config.model.implementation == "auto" and any(key.endswith(f"lm_head{DOWN}") for key in keys):
        config = config.replace(
            model={"implementation": "transformers"}
        )  # The built-in decoder takes none there.
    if theirs.get("lora_dropout") and config.lora and "dropout" not in config.lora.model_fields_set:
        logger.info(
            "The adapter was trained with a dropout of %s; lora.dropout sets one.", theirs["lora_dropout"]
        )
    return config, adapter


def _agreeing(config: Config, settings: dict[str, Any]) -> Config:
    assert config.lora is not None
    for key in settings.keys() & config.lora.model_fields_set:
        if (given := getattr(config.lora, key)) != settings[key]:
            raise InputError(f"lora.{key}={given!r}, but lora.init_from has {settings[key]!r}; leave it out.")
    return config.replace(lora=settings)


def with_targets(config: Config, adapter: Adapter, provider: LanguageModelProvider) -> Config:
    """Write into the job which layers the adapter's file has, and which weights it trained whole."""
    assert config.lora is not None
    with torch.device("meta"):
        model = provider.build(Stage(), alone_on_cpu())
    keys, theirs = open_tensors([adapter.weights]), adapter.source.config
    modules = {PREFIX + provider.name_in_source(name): name for name, _ in model.named_modules()}
    targets, stacks = [], {end.rpartition(".")[2] for end in theirs.get("target_parameters") or ()}
    for key, name in modules.items():
        if key + DOWN in keys:
            found = stacks_of(model.get_submodule(name))
            targets += [f"{name}.{stack}" for stack in found if stack in stacks] if found else [name]
    if not targets:
        raise InputError(
            f"lora.init_from={adapter.source.name!r} has no adapter for a layer of {provider.describe()}."
        )
    usable = config.lora.model_copy(update={"targets": targets})
    if odd := set(targets) - {*targeted_layers(model, usable), *targeted_stacks(model, usable)}:
        option = "target_parameters" if stacks else "target_modules"
        raise InputError(
            f"lora.init_from: {option} has {list_names(odd, 3)}, which cannot take an adapter here."
        )
    short = sorted(
        {
            ".".join(name.split(".")[-2:]) if ".experts." in name else name.rpartition(".")[2]
            for name in targets
        }
    )
    shortened = config.lora.model_copy(update={"targets": short})
    is_same = {*targeted_layers(model, shortened), *targeted_stacks(model, shortened)} == set(targets)
    saved = tuple(theirs.get("modules_to_save") or ())
    weights = [*dict(model.named_parameters(remove_duplicate=False)), *provider.omitted_ties]
    whole = [
        provider.omitted_ties.get(name, name)
        for name in weights
        if PREFIX + provider.name_in_source(name) in keys and any(f"{end}." in f"{name}." for end in saved)
    ]
    config = _agreeing(config, {"targets": short if is_same else targets})
    return config.replace(lora={"also_train": sorted({*whole, *usable.also_train})})
