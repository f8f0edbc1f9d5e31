"""A job cut down to fit one machine, in a way that keeps what is uneven about it."""

import contextlib
import itertools
import json
import math
import random
from collections.abc import Collection
from pathlib import Path
from typing import Any

from meshwright.config import Config, DataConfig, DistributedConfig
from meshwright.config.batches import plan_batches
from meshwright.config.distributed import AUTO, divisors
from meshwright.config.patterns import matches
from meshwright.errors import InputError
from meshwright.models.spec.architecture import Architecture, Unsupported
from meshwright.models.spec.layout import check_layout
from meshwright.models.spec.parameters import Parameter, decoder_parameters
from meshwright.tools.outline import (
    NO_SOURCE,
    builtin_architecture,
    job_outline,
    model_keys,
    without_adapter,
    without_source,
)

MAX_LENGTH = 64
MAX_VOCABULARY = 512
_AXES = ("tp", "pp", "cp", "ep", "dp_shard", "dp_replicate")


def shrink(config: Config, nproc: int, steps: int, folder: Path, held: Collection[str] = ()) -> Config:
    """Make the job's model and rows smaller, with random weights and made-up rows in `folder`.

    The job's own `code.data` stays, and with it the vocabulary. So do the `held` degrees (`distributed.tp`).
    """
    if config.code.model is not None:
        raise InputError("--shrink cannot narrow a model of your own; the job names code.model.")
    config = without_adapter(config)
    given = _fitted(config.distributed, nproc, held)
    layout = given.resolve(nproc)
    small = _small_model(config, layout, folder).model_copy(update={"samples": None})
    if config.lora and (config.trained_tokens or config.data.add_tokens or config.data.eos_token):
        small = small.replace(lora={"train_tokens": [7, job_outline(small).sizes.vocab_size - 1]})
    if config.task.frozen_source is not None:
        small = _with_small_companion(small, config, layout, folder)

    batch = config.train.global_batch_size
    rows = min(plan_batches(batch, config.train.micro_batch_size, layout).rows, 2)
    batch = min(batch, layout.dp * rows * max(layout.stage_count, 2) + batch % layout.dp)
    split = small.distributed.pp_split if layout.pp > 1 and layout.pp_split else None
    small = small.model_copy(update={"distributed": given}).replace(
        train={
            "steps": steps,
            "epochs": None,
            "tokens": None,
            "phases": [],
            "skip_steps": [],
            "global_batch_size": batch,
            "micro_batch_size": rows,
        },
        distributed={"pp_split": split},
    )
    if config.code.schedule is None:  # A long warm-up would leave these few steps without effect.
        small = small.replace(schedule={"warmup_steps": 0})
    return small


def _small_model(config: Config, layout: DistributedConfig, folder: Path) -> Config:
    try:
        return _small_decoder(config, builtin_architecture(config), layout, folder)
    except Unsupported:
        return _small_transformers(config, layout, folder)


def _with_small_companion(small: Config, config: Config, layout: DistributedConfig, folder: Path) -> Config:
    """Shrink the teacher or the reference too, to the small model's vocabulary, and save it as a source."""
    from meshwright.job.companions import job_of
    from meshwright.models.transformers.miniature import save_random
    from meshwright.tasks.task import Frozen

    alone, place = job_of(Frozen(config.task.frozen_source, config.task.revision), config), folder / "frozen"
    place.mkdir()
    keys = model_keys(
        _small_model(alone, layout.for_other_model(bool(job_outline(alone).sizes.experts)), place)
    )
    size, text = job_outline(small).sizes.vocab_size, keys.get("text_config", keys)
    text |= {"vocab_size": size, "pad_token_id": (pad := text.get("pad_token_id")) and pad % size}
    source = str(save_random(keys, place / "model"))
    return small.replace(task={"teacher" if config.task.teacher else "reference": source, "revision": None})


def _small_decoder(config: Config, arch: Architecture, layout: DistributedConfig, folder: Path) -> Config:
    check_layout(arch, layout)
    split = [min(count, 2) for count in layout.pp_split] if layout.pp > 1 and layout.pp_split else None
    small = without_source(config)
    block = 64 if config.model.quantize else 32  # tp may not cut a block of quantised values.
    keys = small.model.config | _smaller(arch, layout, sum(split or ()), small.model.config, block)
    if config.code.data is None:
        keys["vocab_size"] = size = min(
            arch.vocab_size, MAX_VOCABULARY // layout.tp * layout.tp + arch.vocab_size % layout.tp
        )
        keys["pad_token_id"] = arch.pad_id and arch.pad_id % size
        small = small.model_copy(update={"data": _made_up_data(config, range(size), MAX_LENGTH, folder)})
    return _without_lost_patterns(
        small.replace(model={"config": keys}, distributed={"pp_split": split}), arch
    )


def _small_transformers(config: Config, layout: DistributedConfig, folder: Path) -> Config:
    """The model is narrowed as for the check before a job's first step, so it keeps its depth."""
    from meshwright.models.transformers.config import known_keys, transformers_config
    from meshwright.models.transformers.miniature import save_random
    from meshwright.models.transformers.narrow import ROW_LENGTH, narrow, text_ids
    from meshwright.models.transformers.towers import class_with_towers

    job_outline(config).check(layout)
    if config.code.data is not None:
        raise InputError("--shrink narrows a Transformers model's vocabulary, so it cannot use code.data.")
    settings = transformers_config(model_keys(config))
    keys = narrow(settings.to_dict(), config.data.seq_len, layout.tp, layout.ep)
    keys = {key: keys[key] for key in keys if key in known_keys(settings) or key in config.model.config}
    ids = text_ids(keys.get("text_config", keys)["vocab_size"])
    model = {
        **NO_SOURCE,
        "config": keys,
        "implementation": "transformers",
    }
    if config.model.source is not None and class_with_towers(
        settings
    ):  # Only a source leaves its towers out.
        model |= {"source": str(save_random(keys, folder / "source")), "config": {}}
    small = config.model_copy(update={"data": _made_up_data(config, ids, ROW_LENGTH, folder)})
    return small.replace(model=model)


def describe(small: Config, nproc: int) -> str:
    sizes, tokens = (
        job_outline(small).sizes,
        f"{small.train.global_batch_size} × {small.data.seq_len} tokens a step",
    )
    model = f"{sizes.layers} layers of width {sizes.hidden_size}, {sizes.vocab_size} token ids"
    return f"Shrunk to {model} and {tokens}, as {small.distributed.resolve(nproc).describe()}."


def _fitted(layout: DistributedConfig, nproc: int, held: Collection[str]) -> DistributedConfig:
    """The job's layout if `nproc` ranks can run it, or else the one that keeps most of its axes in use."""
    with contextlib.suppress(InputError):
        layout.resolve(nproc)
        return layout

    def options(name: str) -> list[int]:
        size = getattr(layout, name)
        if f"distributed.{name}" in held:
            return [size]
        return divisors(nproc if name == "dp_shard" or size == AUTO else math.gcd(size, nproc))

    def likeness(other: DistributedConfig) -> tuple[Any, ...]:
        resolved = other.resolve(nproc)
        kept = [getattr(resolved, name) > 1 and getattr(layout, name) != 1 for name in _AXES]
        return sum(kept), kept, [getattr(resolved, name) for name in _AXES]

    found = []
    for degrees in itertools.product(*map(options, _AXES)):
        changes: dict[str, Any] = dict(zip(_AXES, degrees, strict=True))
        if changes["pp"] != layout.pp:
            changes |= {"pp_split": None, "pp_stages_per_rank": layout.stages_per_rank}
        if layout.edp_shard > 1 and "distributed.edp_shard" not in held:
            changes["edp_shard"] = AUTO
        with contextlib.suppress(InputError):
            found.append((likeness(other := layout.model_copy(update=changes)), other))
    return max(found, key=lambda entry: entry[0])[1] if found else layout


def _smaller(
    arch: Architecture, layout: DistributedConfig, layers: int, keys: dict[str, Any], block: int
) -> dict[str, Any]:
    """Smaller sizes with the same remainders. If `layers` is 0, there is one layer more than stages."""
    common = math.gcd(arch.heads // layout.tp, arch.kv_heads // math.gcd(arch.kv_heads, layout.tp))
    least = max(layout.stage_count + 1, arch.sparse_layers[0] + 1 if arch.sparse_layers else 0)
    layers = layers or min(arch.layers, least)
    changes: dict[str, Any] = {
        "num_hidden_layers": layers,
        "hidden_size": min(arch.hidden_size, 64),
        "intermediate_size": min(
            arch.intermediate_size, block * layout.tp + arch.intermediate_size % layout.tp
        ),
        "num_attention_heads": arch.heads // common,
        "num_key_value_heads": arch.kv_heads // common,
        "head_dim": min(arch.head_dim, block if block > 32 else 16),
    }
    if keys.get("layer_types"):
        changes["layer_types"] = keys["layer_types"][:layers]
    if any(arch.windows):
        changes["sliding_window"] = min(*filter(None, arch.windows), MAX_LENGTH // 4)
    if arch.experts:
        experts = min(arch.experts, layout.ep * max(-(-8 // layout.ep), 2))
        changes |= {"num_experts": experts, "num_local_experts": experts}
        changes["num_experts_per_tok"] = min(arch.top_k, max(experts // 2, 1))
        if arch.model_type == "qwen3_moe":
            changes["moe_intermediate_size"] = min(arch.expert_size, 32)
    return changes


def _made_up_data(config: Config, vocabulary: range, longest: int, folder: Path) -> DataConfig:
    """Write rows of the task's kind and of uneven length, whose first tokens are not supervised."""
    from meshwright.job.resolve import task_of

    draw, length, path = random.Random(0), min(config.data.seq_len, longest), folder / "rows.jsonl"
    kind = task_of(config).traits.rows
    with path.open("w") as file:
        for _ in range(256):
            ids = draw.choices(vocabulary, k=draw.randint(2, max(length, 2)))
            given = draw.randrange(len(ids) // 2)
            row: dict[str, Any] = {"input_ids": ids, "labels": [-100] * given + ids[given:]}
            if kind == "pairs":
                other = draw.choices(vocabulary, k=draw.randint(2, max(length - given, 2)))
                row = {"prompt_ids": ids[:given], "chosen_ids": ids[given:], "rejected_ids": other}
            elif kind == "labelled":
                row = {"prompt_ids": ids[:given], "completion_ids": ids[given:], "label": draw.random() < 0.5}
            print(json.dumps(row), file=file)
    pack = config.data.pack and kind == "documents"
    return DataConfig(train=str(path), seq_len=length, pack=pack, cache_dir=str(folder / "cache"))


def _without_lost_patterns(small: Config, original: Architecture) -> Config:
    """Leave out the patterns that named only layers which are gone."""
    before, after = (decoder_parameters(arch, small.lora) for arch in (original, builtin_architecture(small)))

    def stays(pattern: str) -> bool:
        return _matches_any(after, pattern) or not _matches_any(before, pattern)

    groups = [group.model_dump() for group in small.optimizer.groups if stays(group.match)]
    small = small.replace(
        model={"freeze": list(filter(stays, small.model.freeze))}, optimizer={"groups": groups}
    )
    if (lora := small.lora) is None:
        return small
    targets = [] if lora.targets == "all-linear" else list(filter(stays, lora.targets))
    return small.replace(
        lora={"targets": targets or "all-linear", "also_train": list(filter(stays, lora.also_train))}
    )


def _matches_any(parameters: list[Parameter], pattern: str) -> bool:
    return any(matches(parameter.name, pattern) for parameter in parameters)
