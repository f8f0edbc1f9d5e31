"""What a model can do: each dimension with its degrees, and packing. No weights are read."""

import math
from collections.abc import Iterable
from typing import Any

from meshwright.config import Config, DistributedConfig
from meshwright.config.distributed import divisors
from meshwright.config.paths import expanded
from meshwright.errors import InputError
from meshwright.models.spec.layout import Unfit
from meshwright.models.spec.outline import Outline
from meshwright.tools.outline import outline_for
from meshwright.tools.tables import format_table
from meshwright.weights.source import open_source

MAX_TP = 16


def inspect_model(name: str, seq_len: int) -> str:
    """`name` is a folder, a model type or a Hub id."""
    keys = _keys_of(name)
    is_quantized = bool(keys.pop("quantization_config", None))
    model = outline_for(keys, Config().replace(data={"seq_len": seq_len}), text_only=True)
    model.check(DistributedConfig())
    sizes, count = model.sizes, sum(math.prod(parameter.shape) for parameter in model.parameters)
    tp = sorted({2, *(degree for degree in divisors(sizes.heads) if 1 < degree <= MAX_TP)})
    rows = [
        ["dp_shard, dp_replicate", "any"],
        ["tp", _listed(model, "tp", tp)],
        ["pp", _refusal(model, pp=2) or _deepest_pipeline(model)],
        ["cp", _refusal(model, cp=2) or "any"],
        ["ep", _listed(model, "ep", divisors(max(sizes.experts, 2))[1:])],
        ["packing", f"no: {model.why_not_packed}" if model.why_not_packed else "yes"],
    ]
    notes = model.notes(DistributedConfig(tp=next((d for d in tp if not _refusal(model, tp=d)), 1), cp=2))
    notes += ["Its weights are quantized; train from an unquantized copy."] * is_quantized
    title = f"{model.name}: {count:,} parameters, for sequences of {seq_len:,}"
    return "\n".join([title, "", format_table(rows), *[""] * bool(notes), *notes])


def _keys_of(name: str) -> dict[str, Any]:
    if "/" in name or expanded(name).exists():
        return dict(open_source(name, None).config)
    from transformers import CONFIG_MAPPING

    if name not in CONFIG_MAPPING:  # Some models on the Hub have no owner in their id.
        return dict(open_source(name, None).config)
    try:
        keys = CONFIG_MAPPING[name]().to_dict()
    except Exception as error:  # Configs check their settings with every kind of exception.
        raise InputError(f"The model type {name} has no defaults; name a folder or a Hub id.") from error
    return keys | {"is_decoder": True} if "is_decoder" in keys else keys


def _refusal(model: Outline, **degrees: int) -> str | None:
    try:
        model.check(DistributedConfig.model_validate(degrees))
    except Unfit as error:
        return f"no: {error.cause}"
    except InputError as error:
        return f"no: {error}"
    return None


def _deepest_pipeline(model: Outline) -> str:
    """Trying every cut of a deep model would take a minute."""
    layers = model.sizes.layers
    return "2; some other cuts are refused" if _refusal(model, pp=min(layers, 8)) else f"2 to {layers}"


def _listed(model: Outline, dimension: str, degrees: Iterable[int]) -> str:
    refusals = {degree: _refusal(model, **{dimension: degree}) for degree in degrees}
    return ", ".join(str(d) for d, refusal in refusals.items() if not refusal) or str(refusals[min(refusals)])
