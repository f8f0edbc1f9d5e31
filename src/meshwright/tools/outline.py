"""A job's architecture, read from its config without any weights. The built-in decoder's needs no torch."""

from typing import Any

from meshwright.config import Config
from meshwright.config.paths import expanded
from meshwright.errors import InputError
from meshwright.models.spec.architecture import (
    FAMILIES,
    Architecture,
    Unsupported,
    check_keys,
    known_keys,
    read_architecture,
)
from meshwright.models.spec.outline import Outline, decoder_outline
from meshwright.models.spec.spellings import merge_config
from meshwright.weights.source import open_source

# A job that gives all of these is taken to give the whole architecture, and the Hub is not asked.
_SHAPE = {
    *("model_type", "vocab_size", "hidden_size", "intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
}
NO_SOURCE = {"source": None, "revision": None, "files": None, "new_tokens": None}


def _gives_shape(keys: dict[str, Any]) -> bool:
    return _SHAPE.issubset({*keys, *(keys.get("text_config") or ())})


def model_keys(config: Config) -> dict[str, Any]:
    """The keys of the job's `config.json`. Of a source, only that file is read, and only if need be."""
    given, source = config.model.config, config.model.source
    if source is not None and (expanded(source).is_dir() or not _gives_shape(given)):
        return merge_config(open_source(source, config.model.revision, config.model.files).config, given)
    if not given:
        raise InputError("The job has no model: give model.source, or an architecture in [model.config].")
    keys = merge_config({"model_type": "llama"}, given)
    if not keys.keys() & {"vocab_size", "text_config"}:
        from meshwright.data.tokenizers.load import load_tokenizer

        keys["vocab_size"] = load_tokenizer(config.data.tokenizer or "bytes").vocab_size
    return keys


def without_source(config: Config) -> Config:
    """The job with random weights in place of its source, unless only Transformers can read that."""
    keys = model_keys(config)
    if (family := str(keys.get("model_type"))) in FAMILIES:  # A config.json may hold keys that a job may not.
        wanted = known_keys(family) | config.model.config.keys()
        keys = {key: value for key, value in keys.items() if key in wanted}
    elif config.model.source is not None and not _gives_shape(config.model.config):
        return config
    return config.replace(model={**NO_SOURCE, "config": keys})


def without_adapter(config: Config) -> Config:
    """The job with the settings of its `lora.init_from` written out, in place of that."""
    if config.lora and config.lora.init_from:
        from meshwright.job.resolve import resolve_model

        config = resolve_model(config).config.replace(lora={"init_from": None, "revision": None})
    return config


def builtin_architecture(config: Config) -> Architecture:
    """The job's architecture. Raises `Unsupported` if the job does not run in the built-in decoder."""
    if config.code.model is not None or config.model.implementation == "transformers":
        raise Unsupported("the job names " + ("code.model" if config.code.model else "Transformers' code"))
    arch = read_architecture(model_keys(config))
    check_keys(config.model.config, known_keys(arch.model_type), arch.model_type)
    return arch


def job_outline(config: Config) -> Outline:
    if config.code.model is not None:
        raise Unsupported("the job names code.model")
    return outline_for(model_keys(config), config, text_only=config.model.source is not None)


def outline_for(keys: dict[str, Any], config: Config, text_only: bool) -> Outline:
    """That of the implementation which the job would get for a model with these `keys`."""
    if config.model.implementation != "transformers":
        try:
            arch = read_architecture(keys)
        except Unsupported:
            if config.model.implementation == "builtin":
                raise
        else:
            check_keys(config.model.config, known_keys(arch.model_type), arch.model_type)
            return decoder_outline(arch, config.lora, config.data.seq_len)
    from meshwright.models.choose import transformers_outline

    return transformers_outline(keys, config, text_only)
