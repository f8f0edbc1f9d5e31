"""The JSON files beside a model's tensors. No torch."""

import json
from pathlib import Path
from typing import Any

from meshwright.errors import InputError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_JSON_BYTES = 64 * 2**20


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {MAX_JSON_BYTES // 2**20} MiB")
        values = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return values


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def indexed_files(index: Path) -> list[str]:
    """The files that an index names, all of which lie beside it."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"{index} has no weight_map.")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise InputError(f"{index} names {name!r}, which is not a safetensors file of its own folder.")
    return sorted(set(weight_map.values()))


def dequantized_scheme(config: dict[str, Any]) -> dict[str, Any] | None:
    """A model's `quantization_config`, if it names a scheme whose weights are dequantised as they load."""
    settings = config.get("quantization_config")
    return (
        settings if isinstance(settings, dict) and settings.get("quant_method") in ("fp8", "mxfp4") else None
    )
