"""Which provider builds a job's model: the user's own, the built-in decoder, or Transformers."""

import logging
from dataclasses import replace
from typing import Any

from torch import nn

from meshwright.config import Config
from meshwright.errors import InputError
from meshwright.models.decoder.provider import DecoderProvider
from meshwright.models.language.provider import LanguageModelProvider, ModelOptions
from meshwright.models.plain import ModuleProvider
from meshwright.models.provider import ModelProvider
from meshwright.models.spec.architecture import Unsupported, check_keys, known_keys
from meshwright.models.spec.outline import Outline
from meshwright.models.spec.spellings import merge_config
from meshwright.models.transformers.provider import TransformersProvider
from meshwright.weights.source import Source

logger = logging.getLogger(__name__)


def own_provider(model: object) -> ModelProvider:
    if isinstance(model, nn.Module):
        return ModuleProvider(model)
    if isinstance(model, ModelProvider):
        return model
    raise InputError(f"model must be an nn.Module or a ModelProvider, not a {type(model).__name__}.")


def language_provider(
    config: Config, source: Source | None, scores: bool = False, vocab_size: int | None = None
) -> LanguageModelProvider:
    """A `vocab_size` stands in for that of a new model whose data has not been read yet."""
    changes, wanted = config.model.config, config.model.implementation
    if source is None and not changes:
        raise InputError("The job has no model: give model.source, or an architecture in [model.config].")
    keys, options = model_keys(config, source), replace(model_options(config), scores=scores)
    if source is None and vocab_size:
        keys.setdefault("vocab_size", vocab_size)
    if wanted != "transformers":
        try:
            provider = DecoderProvider(keys, source, options)
        except Unsupported as reason:
            if wanted == "builtin":
                raise InputError(f"model.implementation='builtin' cannot run this model: {reason}.") from None
            if vocab_size is None:
                logger.info("Using Transformers, since in the built-in decoder %s.", reason)
        else:
            check_keys(changes, known_keys(provider.arch.model_type), provider.arch.model_type)
            return provider
    return TransformersProvider(keys, source, options, changes)


def transformers_outline(keys: dict[str, Any], config: Config, text_only: bool) -> Outline:
    """`keys` are the model's whole `config.json`."""
    options = replace(model_options(config), float8=None)  # Planning for float8 needs no torchao.
    return TransformersProvider(keys, None, options, config.model.config, text_only).outline(config.lora)


def model_keys(config: Config, source: Source | None) -> dict[str, Any]:
    """The model's `config.json`, with the job's changes."""
    return merge_config(source.config if source else {"model_type": "llama"}, config.model.config)


def model_options(config: Config) -> ModelOptions:
    model, train = config.model, config.train
    return ModelOptions(
        config.data.seq_len,
        train.compile,
        train.float8,
        model.balancing,
        model.balancing_bias_rate,
        check=model.check,
        new_tokens=range(*model.new_tokens) if model.new_tokens else None,
    )
