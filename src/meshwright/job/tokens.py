"""Tokens that the source does not know: growing the model for them, and training their rows."""

import logging
from typing import Any

from meshwright.config import Config
from meshwright.config.patterns import matches
from meshwright.data.tokenizers.base import Tokenizer
from meshwright.data.tokenizers.load import load_tokenizer
from meshwright.errors import InputError
from meshwright.models.choose import model_keys
from meshwright.models.language.provider import LanguageModelProvider
from meshwright.weights.adapter import Adapter
from meshwright.weights.source import Source

logger = logging.getLogger(__name__)


def with_new_tokens(
    config: Config, source: Source, adapter: Adapter | None, tokenizer: Tokenizer | None, has_begun: bool
) -> Config:
    """Write into the job its `vocab_size`, its new ids, and under LoRA the ids whose rows are trained.

    A larger `data.tokenizer` by itself does not change a run that `has_begun` without these.
    """
    data, keys = config.data, model_keys(config, source)
    rows, size = _text(source.config).get("vocab_size"), _text(keys).get("vocab_size")
    named = tokenizer.ids_of([*data.add_tokens, *filter(None, [data.eos_token])]) if tokenizer else []
    new = config.model.new_tokens
    if new is None and rows and size:
        known = wanted = rows
        if tokenizer and (named or (data.tokenizer and not has_begun)):
            own = _tokens_of(source) or rows
            if tokenizer.vocab_size > own:  # An adapter was trained with the rows of its tokens as they are.
                known = min(max(own, _tokens_of(adapter.source) if adapter else 0), rows)
                wanted = tokenizer.vocab_size
        new = (known, wanted) if wanted > known else (rows, size) if size > rows else None
    if new is not None:
        config = config.replace(model={"new_tokens": new})
        if size and new[1] > size:
            config = _with_vocab_size(config, keys, new[1])
    if config.lora is not None and named:
        reused = [id for id in named if not (new and new[0] <= id < new[1])]
        config = config.replace(lora={"train_tokens": sorted({*config.lora.train_tokens, *reused})})
    return config


def _tokens_of(source: Source) -> int:
    return load_tokenizer(source.name, source.revision).vocab_size if source.has_tokenizer else 0


def _text(keys: dict) -> dict:
    return keys.get("text_config") or keys


def _with_vocab_size(config: Config, keys: dict, size: int) -> Config:
    text = _text(keys)
    if "vocab_size" in _text(config.model.config):
        raise InputError(
            f"model.config.vocab_size={text['vocab_size']} is less than the {size} tokens; leave it out."
        )
    for key in (key for key in text if key.startswith("vocab_size_") and text[key] == text["vocab_size"]):
        raise InputError(f"The model cannot grow for new tokens, since {key} sizes another table over them.")
    change = {"vocab_size": size} if text is keys else {"text_config": text | {"vocab_size": size}}
    return config.replace(model={"config": config.model.config | change})


def warn_of_untrained_end(config: Config, provider: LanguageModelProvider, tokenizer: Tokenizer) -> None:
    """A model cannot learn to write a token whose row is frozen and looks like those of all unused tokens."""
    source, end = provider.source, tokenizer.end_of_turn_id
    if source is None or end is None or provider.options.scores or config.checkpoint.branch_from:
        return
    name = provider.vocabulary_weights[-1]
    is_frozen = is_named = any(matches(name, pattern) for pattern in config.model.freeze)
    if lora := config.lora:
        is_adapted = provider.output_layer in lora.targets or end in config.trained_tokens
        is_frozen |= not (is_adapted or any(matches(name, pattern) for pattern in lora.also_train))
    if not is_frozen:
        return
    settings = (source.generation_config(), source.config, _text(source.config))
    is_stop = any(end in _listed(keys.get("eos_token_id")) for keys in settings)
    if not is_stop or not provider.pretrained_tensors()[name].select(end).whole().abs().max() > 1e-10:
        token = tokenizer.decode([end])
        logger.warning(
            "The chat template ends a turn with %s, which the base model does not seem to be trained to "
            "write, and its row of the output layer is frozen. The tuned model may never stop. %s",
            token,
            "Take that layer out of model.freeze."
            if is_named
            else f'Set data.add_tokens = ["{token}"] to train that row.',
        )


def ends_in_common(config: Config, tokenizer: Tokenizer, eos_token_id: Any) -> list[int]:
    """A source's end tokens, or none if they show that the job's tokenizer has another vocabulary."""
    ends = _listed(eos_token_id)
    return ends if config.data.eos_token or set(ends) & set(tokenizer.stop_ids) else []


def _listed(ids: Any) -> list[int]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]
