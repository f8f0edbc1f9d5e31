"""A PEFT adapter's files, in a folder or on the Hub. Only JSON and safetensors are read."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt, ValidationError

from meshwright.errors import InputError
from meshwright.weights.source import Source, open_source

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# The options that are honoured, whose effect the file's keys show, or that have none on a trained adapter.
_KNOWN = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "use_rslora", "lora_dropout", "fan_in_fan_out", "inference_mode", "runtime_config"),
    *("target_modules", "exclude_modules", "target_parameters", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    *("megatron_core", "qalora_group_size", "eva_config"),
}
# Other ways to initialise an adapter also change the base model's weights.
_HARMLESS: dict[str, list[Any]] = {
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


class _Types(BaseModel):
    """The options that are read before the job's own checks see them."""

    base_model_name_or_path: str | None = None
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None


@dataclass(frozen=True)
class Adapter:
    source: Source
    """Its `config` is the adapter's."""
    weights: Path

    @property
    def identity(self) -> str:
        with self.weights.open("rb") as file:
            return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}"


def open_adapter(name: str, revision: str | None = None) -> Adapter:
    what = f"lora.init_from={name!r}"
    try:
        source = open_source(name, revision, config_name=CONFIG)
        weights = source.file(WEIGHTS)
    except InputError as error:
        raise InputError(
            str(error).replace("model.source", "lora.init_from").replace("model.rev", "lora.rev")
        ) from None
    settings: dict[str, Any] = source.config
    if settings.get("peft_type") != "LORA":
        raise InputError(
            f"{what} has peft_type={settings.get('peft_type')!r}, and only LORA can be continued."
        )
    try:
        _Types.model_validate(settings, strict=True)
    except ValidationError as error:
        raise InputError(f"{what} has a malformed {error.errors()[0]['loc'][0]} in its {CONFIG}.") from None
    unknown = {k: v for k, v in settings.items() if v and k not in _KNOWN and v not in _HARMLESS.get(k, ())}
    if unknown:
        options = " and ".join(f"{key}={repr(value)[:80]}" for key, value in unknown.items())
        raise InputError(f"{what} uses {options}, which meshwright cannot honour. Merge it in PEFT instead.")
    if weights is None:
        raise InputError(f"{what} has no {WEIGHTS}. A pickled adapter is not read, since it can run code.")
    return Adapter(source, weights)
