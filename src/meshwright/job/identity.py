"""A run's identity: the values that decide its result, which a resume must find unchanged.

Checkpoints store it, so its keys are a stored format. They are written out here and in each provider's
`identity`, and are never renamed. To add a key, write it out, and give it an entry in `LATER_KEYS`.
"""

from typing import Any

import torch

from meshwright.checkpoint.store import Checkpoint
from meshwright.config import Config
from meshwright.job.pinning import FIRST_WEIGHTS, REFERENCE, first_weights, recorded_implementation
from meshwright.job.resolve import Resolved
from meshwright.runtime.device import compute_dtype

Identity = dict[str, Any]

SETTINGS = {
    "train": ("seed", "global_batch_size", "max_grad_norm", "float8", "phases"),
    "data": ("seq_len", "pack", "shuffle"),
    "distributed": ("param_dtype", "reduce_dtype"),
    "code": ("model", "task", "data", "optimizer", "schedule"),
    "model": ("freeze", "new_tokens", "quantize"),
    "optimizer": (
        *("name", "lr", "betas", "eps", "weight_decay", "fp32_main_params", "groups"),
        *("muon_momentum", "muon_except"),
    ),
    "schedule": ("name", "warmup_steps", "min_lr_ratio", "decay_ratio"),
    "task": (
        *("name", "beta", "loss", "desirable_weight", "undesirable_weight"),
        *("divergence", "temperature", "language_weight"),
    ),
    "lora": ("rank", "alpha", "targets", "also_train", "rslora", "dropout", "train_tokens"),
}
"""The config's keys that the identity holds under their own names."""
GROUP_SETTINGS = ("match", "lr", "weight_decay")
"""The keys of each entry of `optimizer.groups`."""
LATER_KEYS: Identity = {
    **{f"task.{key}": None for key in SETTINGS["task"]},
    **{"task.name": "language", "model.new_tokens": None, "model.quantize": None, "train.phases": []},
    **{"lora.rslora": False, "lora.dropout": 0.0, "lora.train_tokens": []},
}
"""Each key that the first release did not record, with the value that describes the runs made without it.

For example `"train.z_loss": 0.0`, or `"model logit_scale": 1.0` for a field of `Architecture`.
"""

_DTYPE, _IMPLEMENTATION = "distributed.param_dtype", "model.implementation"
_UNORDERED = ("model.freeze", "optimizer.muon_except", "lora.targets", "lora.also_train", "lora.train_tokens")


def identity(resolved: Resolved, dtype: torch.dtype, reference_origin: str | None) -> Identity:
    """The identity of a job, with every default replaced by the value that it stands for."""
    sections = resolved.config.model_dump(mode="json")
    values = {
        f"{name}.{key}": sections[name][key] for name in SETTINGS if sections[name] for key in SETTINGS[name]
    }
    values["optimizer.groups"] = [
        {key: group[key] for key in GROUP_SETTINGS} for group in values["optimizer.groups"]
    ]
    values["train.steps"] = resolved.total_steps
    values["schedule.warmup_steps"] = resolved.config.schedule.warmup(resolved.total_steps)
    values[_DTYPE] = _name(dtype)
    if resolved.code.model is None and resolved.language:
        values[_IMPLEMENTATION] = resolved.language.implementation
    values[REFERENCE] = reference_origin
    if reference_origin and resolved.config.checkpoint.branch_mode == "continue":
        values[FIRST_WEIGHTS] = first_weights(resolved.config)
    values["lora.init_from"] = resolved.adapter and resolved.adapter.identity
    for companion in resolved.companions.values():
        values |= companion.identity
    return _canonical(values | resolved.datasets.identity | resolved.provider.identity())


def recorded_identity(
    checkpoint: Checkpoint, current: Identity, config: Config, device: torch.device
) -> Identity:
    """A checkpoint's identity as this release would record it, to compare with the `current` job's."""
    values = {key: value for key, value in LATER_KEYS.items() if key in current} | checkpoint.run.identity
    if implementation := recorded_implementation(values, checkpoint.trainer):
        values[_IMPLEMENTATION] = implementation
    # The first release recorded these two defaults as they were written.
    if "schedule.warmup_steps" in values and values["schedule.warmup_steps"] is None:
        values["schedule.warmup_steps"] = min(values["train.steps"] // 10, 100)
    if checkpoint.trainer and values.get(_DTYPE) == "auto":
        # It recorded no device but the one that the job named, and let `auto` resume on any.
        was_on_cpu = checkpoint.trainer.setting("distributed", "device") == "cpu"
        likely = _name(compute_dtype("auto", torch.device("cpu") if was_on_cpu else device))
        if config.distributed.param_dtype in ("auto", likely):
            values[_DTYPE] = current[_DTYPE]
    return _canonical(values)


def _canonical(values: Identity) -> Identity:
    """Spell in one way the settings that give the same run."""
    values = values | {key: sorted(set(values[key])) for key in _UNORDERED if type(values.get(key)) is list}
    if values.get(_DTYPE) == "float32":  # The weights are float32 with or without the setting.
        values["optimizer.fp32_main_params"] = True
    return values


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
