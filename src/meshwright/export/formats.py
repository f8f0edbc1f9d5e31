"""What Transformers and PEFT expect beside the weights."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, get_args

import torch
from torch import nn

from meshwright.config import Config
from meshwright.config.export import ExportDtype
from meshwright.config.patterns import matches
from meshwright.data.tokenizers.base import Tokenizer
from meshwright.errors import InputError, list_names
from meshwright.job.tokens import ends_in_common
from meshwright.models.language.provider import LanguageModelProvider
from meshwright.models.lora.layers import Adapted, is_transposed, trained_whole
from meshwright.models.lora.names import is_adapter
from meshwright.models.lora.peft import PREFIX, PeftTensor, peft_tensors
from meshwright.models.lora.stacks import adapters_of
from meshwright.models.lora.tokens import has_trained_rows
from meshwright.models.spec.spellings import covering, in_both_spellings
from meshwright.models.transformers.config import transformers_config, trusted
from meshwright.models.transformers.towers import class_with_towers
from meshwright.weights.index import read_json
from meshwright.weights.load import tied_names
from meshwright.weights.source import PROCESSOR_FILES, Source

# Keys of `[model.config]` that leave the trained model's outputs as they are.
_ONLY_FOR_TRAINING = ("drop", "router_aux_loss_coef", "router_jitter_noise", "use_cache", "initializer_range")


def model_files(
    config: Config, provider: LanguageModelProvider, tokenizer: Tokenizer | None, dtype: torch.dtype
) -> dict[str, dict[str, Any]]:
    """`config.json` and `generation_config.json`, for readers both old and new, and a processor's files."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    source, settings = provider.source, transformers_config(provider.config)
    full = trusted(provider.config) | json.loads(settings.to_json_string())  # No default is left out.
    if provider.max_positions is None:
        full = covering(full, provider.options.seq_len)
    kind = (source and class_with_towers(settings)) or MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)]
    generation = source.generation_config() if source else {}
    generation = {key: value for key, value in generation.items() if key != "_from_model_config"}
    generation["transformers_version"] = full["transformers_version"]
    ids = _token_ids(config, full.get("text_config", {}) | full | generation, source, tokenizer)
    name = str(dtype).removeprefix("torch.")
    full |= {"architectures": [kind.__name__], "dtype": name}
    # The padding id of config.json is part of the model: that row of the embedding is not trained.
    full |= {"torch_dtype": name, "bos_token_id": ids["bos_token_id"], "eos_token_id": ids["eos_token_id"]}
    full.pop("_name_or_path", None)
    if provider.options.scores:
        return {"config.json": in_both_spellings(full | _classifier_keys(settings, tokenizer))}
    generation = {key: value for key, value in (generation | ids).items() if value is not None}
    processor = filter(None, map(source.side_file, PROCESSOR_FILES)) if source else ()
    files = {path.name: read_json(path) for path in processor}
    return files | {"config.json": in_both_spellings(full), "generation_config.json": generation}


def _classifier_keys(settings: Any, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Transformers reads a row's score at the last token that is not `pad_token_id`."""
    from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

    own, ends = (getattr(settings, key, None) for key in ("pad_token_id", "eos_token_id"))
    is_end = own in (ends if isinstance(ends, list) else [ends])
    return {
        "architectures": [MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(settings)].__name__],
        "id2label": {"0": "LABEL_0"},
        "label2id": {"LABEL_0": 0},
        "pad_token_id": tokenizer.pad_id if tokenizer else None if is_end else own,
    }


def config_dtype(config: dict[str, Any]) -> torch.dtype:
    """The dtype that a source's config gives for its weights."""
    name = str(config.get("dtype") or config.get("torch_dtype"))
    return getattr(torch, name) if name in get_args(ExportDtype) else torch.float32


def _token_ids(
    config: Config, settings: dict[str, Any], source: Source | None, tokenizer: Tokenizer | None
) -> dict[str, Any]:
    ids = {key: settings.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if tokenizer is None:
        return ids
    earlier = ends_in_common(config, tokenizer, ids["eos_token_id"]) if source else []
    kept, stops = ids if earlier else {}, [*dict.fromkeys([*tokenizer.stop_ids, *earlier])]
    return {
        "bos_token_id": kept.get("bos_token_id") if tokenizer.bos_id is None else tokenizer.bos_id,
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
        "pad_token_id": kept.get("pad_token_id") if tokenizer.pad_id is None else tokenizer.pad_id,
    }


def adapter_format(
    config: Config, provider: LanguageModelProvider | None, tokenizer: Tokenizer | None, model: nn.Module
) -> tuple[dict[str, Any], dict[str, PeftTensor]]:
    """`adapter_config.json`, and the tensors of PEFT's file by key."""
    assert config.lora is not None
    source = provider.source if provider else None
    rename, ties = (provider.name_in_source, provider.omitted_ties) if provider else (str, {})
    if source and (lost := _lost_changes(config, source, tokenizer)):
        raise needs_merge(f"the changes to model.config ({list_names(lost)})")
    targets = {name: layer for name, layer in model.named_modules() if isinstance(layer, Adapted)}
    for name in (name for name, layer in targets.items() if hasattr(layer, "token_table")):
        raise needs_merge(f"both an adapter and trained tokens for {name}")
    others = {name for name, _ in (*model.named_modules(), *model.named_parameters())} - targets.keys()
    whole = _modules_to_save(model, trained_whole(model, config.lora), ties)
    saved = {key: name for names in whole.values() for key, name in names.items()}
    if (
        provider
        and config.model.new_tokens
        and any(n.endswith("bias") and n not in saved for n in provider.vocabulary_weights)
    ):
        raise needs_merge("the output layer's bias for new tokens")
    stacks = [
        f"{rename(name)}.{stack}" for name, module in model.named_modules() for stack in adapters_of(module)
    ]
    tables = {
        rename(name): table.token_ids for name, table in model.named_modules() if has_trained_rows(table)
    }
    settings = {
        "peft_type": "LORA",
        "task_type": ("SEQ_CLS" if provider.options.scores else "CAUSAL_LM") if provider and source else None,
        "base_model_name_or_path": source.name if source else None,
        "revision": source.revision if source else None,
        "r": config.lora.rank,
        "lora_alpha": int(config.lora.alpha) if config.lora.alpha % 1 == 0 else config.lora.alpha,
        "lora_dropout": 0.0 if stacks else config.lora.dropout,  # PEFT refuses it beside experts.
        "target_modules": _shortest_names(
            map(rename, targets), [*others, *(provider.left_out if provider else ())]
        ),
        "modules_to_save": sorted(map(rename, whole)) or None,
        "fan_in_fan_out": any(map(is_transposed, targets.values())),
        "bias": "none",
        "inference_mode": True,
    }
    # Older releases of PEFT warn of keys that they do not know.
    optional = {
        "use_rslora": config.lora.rslora,
        "target_parameters": stacks,
        "trainable_token_indices": tables,
        "ensure_weight_tying": len(set(saved.values())) < len(saved),
    }
    tensors = {
        PREFIX + rename(key): PeftTensor(name, tuple(model.state_dict()[name].shape))
        for key, name in saved.items()
    }
    return settings | {key: value for key, value in optional.items() if value}, peft_tensors(
        model, rename, ties
    ) | tensors


def _lost_changes(config: Config, source: Source, tokenizer: Tokenizer | None) -> list[str]:
    """The keys of `[model.config]` that alter outputs. PEFT itself grows a model to its tokenizer."""
    base = dict(source.config)
    if config.model.new_tokens and tokenizer:
        text = base.get("text_config") or base
        size = {"vocab_size": max(tokenizer.vocab_size, text.get("vocab_size", 0))}
        base |= size if text is base else {"text_config": text | size}
    changed = [key for key, value in config.model.config.items() if base.get(key) != value]
    return [key for key in changed if not any(word in key for word in _ONLY_FOR_TRAINING)]


def needs_merge(what: str) -> InputError:
    return InputError(f"A PEFT adapter cannot hold {what}; export with --merge, or set export.merge=true.")


def _modules_to_save(
    model: nn.Module, patterns: list[str], omitted_ties: Mapping[str, str]
) -> dict[str, dict[str, str]]:
    """For each module with a trained weight, PEFT's keys and their tensors' names. PEFT saves it whole."""
    aliases = {**tied_names(model), **omitted_ties}
    names = [name for name in (*model.state_dict(), *omitted_ties) if not is_adapter(name)]
    trained = {aliases.get(name, name) for name in names if any(matches(name, p) for p in patterns)}
    owners = {name.rpartition(".")[0] for name in names if aliases.get(name, name) in trained}
    parents = {name for name, module in model.named_modules() if list(module.children())}
    for owner in sorted(owners):
        # A layer with an adapter counts as a parent.
        if not owner or owner in parents or owner.endswith(".experts"):
            raise needs_merge(f"the weights of {owner or 'the root module'} that lora.also_train selects")
    return {
        owner: {name: aliases.get(name, name) for name in names if name.rpartition(".")[0] == owner}
        for owner in owners
    }


def _shortest_names(targets: Iterable[str], others: Iterable[str]) -> list[str]:
    """The targets' last names, such as `q_proj`, which serving engines expect; ambiguous ones in full."""
    ambiguous = {name.rpartition(".")[2] for name in others}
    return sorted({name if (last := name.rpartition(".")[2]) in ambiguous else last for name in targets})
