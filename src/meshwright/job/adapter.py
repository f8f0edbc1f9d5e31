"""Continuing a PEFT adapter: the settings that `lora.init_from` stands for, and its tensors."""

import logging
import re
from functools import partial
from typing import Any

import torch
from torch import nn

from meshwright.config import Config
from meshwright.errors import InputError, list_names
from meshwright.models.language.provider import LanguageModelProvider
from meshwright.models.lora.layers import targeted_layers, targeted_stacks
from meshwright.models.lora.names import DOWN, is_adapter
from meshwright.models.lora.peft import PREFIX, ROWS, converted, peft_tensors
from meshwright.models.lora.stacks import stacks_of
from meshwright.models.provider import Stage
from meshwright.runtime.fit import check_fit
from meshwright.runtime.session import alone_on_cpu
from meshwright.weights.adapter import Adapter, open_adapter
from meshwright.weights.files import open_tensors
from meshwright.weights.lazy import LazyTensor
from meshwright.weights.load import are_equal, tie, tied_names
from meshwright.weights.mappers import Tensors

logger = logging.getLogger(__name__)
_WRAPPERS = re.compile(r"\.(token_adapter|base_layer)(?=\.)")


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


def adapter_tensors(
    adapter: Adapter, model: nn.Module, provider: LanguageModelProvider
) -> dict[str, LazyTensor]:
    """The adapter's tensors under the names of the adapted `model`, checked against it."""
    what, stored = f"lora.init_from={adapter.source.name!r}", open_tensors([adapter.weights])
    base, aliases = provider.pretrained_tensors(), {**tied_names(model), **provider.omitted_ties}
    known = peft_tensors(model, provider.name_in_source, provider.omitted_ties)
    weights = dict(model.named_parameters(remove_duplicate=False))
    plain = {PREFIX + provider.name_in_source(n): n for n in (*weights, *aliases) if not is_adapter(n)}
    # PEFT also saves some weights of the base, under their wrappers' names.
    stored = {key if key in known else _WRAPPERS.sub("", key): tensor for key, tensor in stored.items()}
    shapes = {key: tuple(weights[aliases.get(name, name)].shape) for key, name in plain.items()}
    optional = [*plain, *(key for key in known if key.endswith(ROWS))]
    check_fit(what, stored, shapes | {key: tensor.shape for key, tensor in known.items()}, optional)

    tensors = {name: stored[key] for key, name in plain.items() if key in stored}
    for alias, name in () if adapter.source.config.get("ensure_weight_tying") else aliases.items():
        if weights[name].requires_grad and (alias in tensors) != (name in tensors):
            tensors = {alias: base[name], name: base[name]} | tensors  # PEFT trained only one use of it.
    tensors = tie(what, tensors, aliases)
    for name in [name for name in tensors if not weights[name].requires_grad]:
        tensors |= _rows_of_frozen(what, name, tensors.pop(name), base, model)
    for key in filter(stored.__contains__, known):
        name, change = known[key].name, partial(known[key].load, base=base)
        tensors[name] = converted(stored[key], tuple(weights[name].shape), change)
    return tensors


def _rows_of_frozen(
    what: str, name: str, saved: LazyTensor, base: Tensors, model: nn.Module
) -> dict[str, LazyTensor]:
    """A frozen weight in the file must be the base's, but for the rows of tokens that are trained here."""
    path = name.rpartition(".")[0]
    ids = getattr(model.get_submodule(path), "token_ids", None) if name.endswith(".weight") else None
    ours = base[name].to(saved.dtype)
    if not ids and are_equal(saved, ours):
        return {}
    differing = (saved.whole() != ours.whole()).reshape(saved.shape[0], -1).any(1).nonzero()[:, 0].tolist()
    if not ids or not set(differing) <= set(ids):
        raise InputError(f"{what} holds other values for the frozen {name} than model.source does.")
    return {
        f"{path}.lora_tokens": LazyTensor.of(saved.whole()[ids].float() - base[name].whole()[ids].float())
    }
