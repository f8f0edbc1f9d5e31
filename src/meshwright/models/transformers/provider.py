"""Any causal language model of Transformers, trained with FSDP or HSDP. Code from the Hub is never run."""

import copy
import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from meshwright.config import DistributedConfig
from meshwright.errors import InputError
from meshwright.models.language.provider import LanguageModelProvider, ModelOptions
from meshwright.models.provider import Stage
from meshwright.models.spec.architecture import check_keys, refuse_quantized
from meshwright.models.transformers import weights
from meshwright.models.transformers.config import UNTRUSTED, known_keys, transformers_config, trusted
from meshwright.models.transformers.experts import guard_unused_experts
from meshwright.models.transformers.model import causal_class
from meshwright.models.transformers.probe import Traits, probe
from meshwright.models.transformers.towers import Towers, class_with_towers, remove_towers
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Shard
from meshwright.weights.lazy import LazyTensor
from meshwright.weights.mappers import Mapper, Tensors
from meshwright.weights.source import Source


class TransformersProvider(LanguageModelProvider):
    implementation = "transformers"

    def __init__(
        self, config: dict[str, Any], source: Source | None, options: ModelOptions, changes: dict[str, Any]
    ) -> None:
        """`changes` are the keys of `config` that the job gave."""
        super().__init__(config, source, options)
        refuse_quantized(config)
        self._settings = transformers_config(config)
        known = known_keys(self._settings) | set(source.config if source else ())
        check_keys(changes, known - UNTRUSTED, self._settings.model_type)
        if options.balancing == "bias":
            raise InputError(
                "model.balancing='bias' needs the built-in decoder; this model runs in Transformers."
            )
        if changes.get("output_router_logits") or "router_aux_loss_coef" in changes:
            raise InputError("model.config asks for a balancing loss, which only the built-in decoder adds.")
        self._whole_class = class_with_towers(self._settings) if source else None
        self.skeleton = self._construct()
        """The plain Transformers model, on the meta device."""
        self._towers = self._whole_class and Towers(self._construct(with_towers=True), self.skeleton)
        self.left_out = self._towers.left_out() if self._towers else ()
        text = self._settings.get_text_config()
        self.vocab_size = text.vocab_size
        limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
        self.max_positions = limit if limit and limit > 0 else None

    @functools.cached_property
    def _traits(self) -> Traits:
        with torch.device("cpu"):
            return probe(self._construct(experts_implementation="eager"))

    @property
    def keeps_documents_apart(self) -> bool:
        return self._traits.keeps_documents_apart

    def check(self, layout: DistributedConfig) -> None:
        super().check(layout)
        if not self._traits.is_causal:
            raise InputError(
                f"{type(self.skeleton).__name__} lets a token see later ones with this config, so it cannot "
                "be trained as a causal language model. An encoder needs model.config.is_decoder=true."
            )

    def build(self, stage: Stage, runtime: Runtime) -> nn.Module:
        model = self._construct()
        model.__class__ = causal_class(model.__class__)
        model.language_head, model.has_plain_head = self.make_head(runtime), self._traits.has_plain_head
        model.uses_dropout, model.max_positions = self.options.dropout, self.max_positions
        if runtime.device.type == "cuda":
            guard_unused_experts(model)
        return model.train()

    def pretrained_tensors(self) -> dict[str, LazyTensor]:
        if self.source is None:
            return {}
        if self._towers is None:
            return weights.pretrained_tensors(self.source, self.skeleton)
        return self._towers.text_tensors(self.source)

    def load(self, shards: Sequence[Shard], runtime: Runtime) -> Collection[str]:
        """Buffers that no file holds do not need the source, which may be gone."""
        saved = self.skeleton.state_dict()
        return super().load(shards, runtime) if any(shard.name in saved for shard in shards) else ()

    def exported_tensors(self, trained: Tensors) -> Tensors:
        if self._towers is None or self.source is None:
            return super().exported_tensors(trained)
        return self._towers.join(trained, self.source.tensors())

    def name_in_source(self, name: str) -> str:
        return self._towers.whole_name(name) if self._towers else name

    def initialize(self, shard: Shard, seed: int) -> None:
        shard.local.copy_(weights.initial_tensor(self.skeleton, shard.name, seed)[shard.box.slices])

    def mapper(self) -> Mapper:
        return weights.TransformersMapper(self.skeleton)

    def describe(self) -> str:
        return f"Transformers' {type(self.skeleton).__name__}"

    def architecture(self) -> dict[str, Any]:
        return {f"model.config.{key}": value for key, value in trusted(self.config).items()}

    def _construct(self, with_towers: bool = False, **options: str) -> Any:
        from transformers import (
            MODEL_FOR_CAUSAL_LM_MAPPING,
            AutoModelForCausalLM,
            AutoModelForImageTextToText,
        )

        name, is_causal = self._settings.model_type, type(self._settings) in MODEL_FOR_CAUSAL_LM_MAPPING
        if not is_causal and self._whole_class is None:
            raise InputError(f"model_type={name!r} is not a causal language model in Transformers.")
        factory = AutoModelForCausalLM if is_causal and not with_towers else AutoModelForImageTextToText
        try:
            with torch.device("meta"):
                model = factory.from_config(
                    copy.deepcopy(self._settings), dtype=torch.float32, trust_remote_code=False, **options
                )
        except Exception as error:  # Models check their settings with every kind of exception.
            raise InputError(f"Transformers cannot build this {name} model: {error!r}") from error
        if type(model) is self._whole_class and not with_towers:
            remove_towers(model)
        return model
