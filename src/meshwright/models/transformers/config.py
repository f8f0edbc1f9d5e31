"""Reading a `config.json` with Transformers, without the keys that would run code."""

import inspect
import json
import tempfile
from pathlib import Path
from typing import Any

from meshwright.errors import InputError, nearest
from meshwright.models.spec.architecture import FAMILIES

# With these a config names code to fetch and run, or another file to read.
UNTRUSTED = {"auto_map", "attn_implementation", "experts_implementation", "configuration_files"}


def transformers_config(config: dict[str, Any]) -> Any:
    """What Transformers makes of this `config.json`."""
    import transformers

    name = config.get("model_type", "llama")
    if not isinstance(name, str) or name not in transformers.CONFIG_MAPPING:
        close = nearest(str(name), transformers.CONFIG_MAPPING.keys())
        hint = f"; did you mean {close}?" if close and "auto_map" not in config else "."
        raise InputError(
            f"model_type={name!r} is unknown to Transformers {transformers.__version__}, "
            f"and a model's own code is never run{hint}"
        )
    with tempfile.TemporaryDirectory() as folder:  # Old spellings are only understood in a file.
        text = json.dumps(trusted(config) | {"model_type": name}, default=str)
        Path(folder, "config.json").write_text(text)
        try:
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Configs check their settings with every kind of exception.
            raise InputError(f"Transformers refuses this {name} config: {error}") from error


def trusted(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: trusted(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if str(key).lstrip("_") not in UNTRUSTED
    }


def known_keys(settings: Any) -> set[str]:
    kind = type(settings)
    keys = {"model_type", "torch_dtype", *inspect.signature(kind).parameters, *kind.attribute_map}
    if settings.model_type in FAMILIES:  # Qwen's models read it, though their configs do not declare it.
        keys.add("head_dim")
    if "rope_parameters" in keys:
        keys |= {"rope_theta", "rope_scaling", "partial_rotary_factor"}
    return {"tie_word_embeddings", "transformers_version", *keys, *kind.attribute_map.values()} - {"kwargs"}
