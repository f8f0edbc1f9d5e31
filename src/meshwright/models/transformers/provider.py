"""Any causal language model of Transformers, trained with FSDP or HSDP. Code from the Hub is never run."""

import copy
import functools
import inspect
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from meshwright.config import DistributedConfig
from meshwright.errors import InputError, nearest
from meshwright.models.padding import require_padding_last
from meshwright.models.provider import ModelProvider, Stage
from meshwright.models.spec.architecture import check_keys, refuse_quantized
from meshwright.models.transformers import weights
from meshwright.models.transformers.experts import guard_unused_experts
from meshwright.models.transformers.probe import keeps_documents_apart
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Shard
from meshwright.weights.lazy import LazyTensor
from meshwright.weights.load import fill
from meshwright.weights.mappers import Mapper
from meshwright.weights.source import Source

# With these a config names code to fetch and run, or another file to read.
_UNTRUSTED = {"auto_map", "attn_implementation", "experts_implementation", "configuration_files"}


class TransformersProvider(ModelProvider):
    """`config` is the merged `config.json`, and `changes` are the keys of it that the job gave."""

    def __init__(self, config: dict[str, Any], source: Source | None, changes: dict[str, Any]) -> None:
        refuse_quantized(config)
        self.config, self.source, self._dropout = config, source, True
        self._settings = transformers_config(config)
        known = _known_keys(self._settings) | set(source.config if source else ())
        check_keys(changes, known - _UNTRUSTED, self._settings.model_type)
        if changes.get("output_router_logits") or "router_aux_loss_coef" in changes:
            raise InputError("model.config asks for a balancing loss, which only the built-in decoder adds.")
        self.skeleton = self._construct()
        """The plain Transformers model, on the meta device."""
        text = self._settings.get_text_config()
        self.vocab_size: int = text.vocab_size
        limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
        self.max_positions: int | None = limit if limit and limit > 0 else None

    @functools.cached_property
    def keeps_documents_apart(self) -> bool:
        """Whether a packed document gives what it gives alone. Found by running the first blocks."""
        return keeps_documents_apart(self._construct(experts_implementation="eager"))

    def check(self, layout: DistributedConfig) -> None:
        super().check(layout)
        _ = self.keeps_documents_apart  # Finding that out also refuses a model that is not causal.

    def without_dropout(self) -> "TransformersProvider":
        steady = copy.copy(self)
        steady._dropout = False
        return steady

    def build(self, stage: Stage, runtime: Runtime) -> nn.Module:
        model = self._construct()
        model.__class__ = _trainable_class(model.__class__)
        model.uses_dropout, model.max_positions = self._dropout, self.max_positions
        if runtime.device.type == "cuda":
            guard_unused_experts(model)
        return model.train()

    def pretrained_tensors(self) -> dict[str, LazyTensor]:
        """The source's tensors under the model's names."""
        return weights.pretrained_tensors(self.source, self.skeleton) if self.source else {}

    def load(self, shards: Sequence[Shard], runtime: Runtime) -> set[str]:
        return fill(shards, self.pretrained_tensors())

    def initialize(self, shard: Shard, seed: int) -> None:
        shard.local.copy_(weights.initial_tensor(self.skeleton, shard.name, seed)[shard.box.slices])

    def mapper(self) -> Mapper:
        return weights.TransformersMapper(self.skeleton)

    def describe(self) -> str:
        return f"Transformers' {type(self.skeleton).__name__}"

    def identity(self) -> dict[str, Any]:
        keys = {f"model.config.{key}": value for key, value in trusted(self.config).items()}
        return keys | {"model.source": self.source and self.source.identity}

    def _construct(self, **options: str) -> Any:
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

        name = self._settings.model_type
        if type(self._settings) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise InputError(f"model_type={name!r} is not a causal language model in Transformers.")
        try:
            with torch.device("meta"):
                return AutoModelForCausalLM.from_config(
                    copy.deepcopy(self._settings), dtype=torch.float32, trust_remote_code=False, **options
                )
        except Exception as error:  # Models check their settings with every kind of exception.
            raise InputError(f"Transformers cannot build this {name} model: {error!r}") from error


class CausalModel(nn.Module):
    """Mixed into the model's class, so that it is called like the built-in decoder and keeps its names."""

    uses_dropout: bool
    arguments: set[str]
    """Those that the model's own `forward` names."""
    max_positions: int | None
    device: torch.device

    def forward(
        self,
        *,
        input_ids: Any,
        position_ids: Any = None,
        attention_mask: Any = None,
        targets: Any = None,
        output: str | None = None,
    ) -> dict[str, torch.Tensor]:
        # Given a mask or a cache, Transformers lets packed documents attend to each other.
        require_padding_last(attention_mask)
        inputs = {"input_ids": self._tensor(input_ids)}
        if position_ids is not None and "position_ids" in self.arguments:
            inputs["position_ids"] = self._tensor(position_ids)
        logits = super().forward(**inputs, use_cache=False, return_dict=True).logits
        if targets is None or output == "logits":
            return {"logits": logits}
        targets = self._tensor(targets)
        losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        return {"logprobs": -losses.view_as(targets)} if output == "logprobs" else {"loss_sum": losses.sum()}

    def next_logits(self, ids: torch.Tensor, cache: list[Any]) -> torch.Tensor:
        """Generation in one process: append `ids` to the text that `cache` holds, which starts as `[]`."""
        text, past = (torch.cat([cache[0], ids]), cache[1]) if cache else (ids, None)
        if self.max_positions and len(text) > self.max_positions:
            raise InputError(f"The text outgrows the model's {self.max_positions} positions; ask for less.")
        key = next((name for name in ("cache", "past_key_values") if name in self.arguments), "")
        # A model that has no cache under either name reads the whole text again.
        inputs = {"input_ids": text[None]} if past is None else {"input_ids": ids[None], key: past}
        outputs = super().forward(**inputs, use_cache=True, return_dict=True)
        cache[:] = text, outputs.get(key)
        return outputs.logits[0, -1]

    def train(self, mode: bool = True) -> "CausalModel":
        return super().train(mode and self.uses_dropout)

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values).to(self.device, torch.long, non_blocking=True)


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
        if str(key).lstrip("_") not in _UNTRUSTED
    }


def _known_keys(settings: Any) -> set[str]:
    kind = type(settings)
    keys = {"model_type", "torch_dtype", *inspect.signature(kind).parameters, *kind.attribute_map}
    if "rope_parameters" in keys:
        keys |= {"rope_theta", "rope_scaling", "partial_rotary_factor"}
    return {"tie_word_embeddings", "transformers_version", *keys, *kind.attribute_map.values()} - {"kwargs"}


@functools.cache
def _trainable_class(base: type[nn.Module]) -> type[CausalModel]:
    arguments = set(inspect.signature(base.forward).parameters)
    return type(base.__name__, (CausalModel, base), {"arguments": arguments})
