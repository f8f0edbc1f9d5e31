"""Any causal language model of Transformers, in any layout. Code from the Hub is never run."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from meshwright.config import DistributedConfig
from meshwright.config.lora import LoraConfig
from meshwright.errors import InputError
from meshwright.kernels.attention import flash_attention
from meshwright.kernels.flash_versions import activate_newest_flash
from meshwright.kernels.float8 import float8_linear, require_torchao
from meshwright.models.language.balancing import Balancing
from meshwright.models.language.provider import LanguageModelProvider, ModelOptions, StandIn
from meshwright.models.lora.stacks import stacks_of
from meshwright.models.provider import Stage
from meshwright.models.spec.architecture import check_keys, refuse_quantized
from meshwright.models.spec.layout import Unfit
from meshwright.models.spec.outline import Outline
from meshwright.models.transformers import weights
from meshwright.models.transformers.assemble import assemble, roundable_layers, split, use_products
from meshwright.models.transformers.config import UNTRUSTED, known_keys, transformers_config, trusted
from meshwright.models.transformers.construct import construct
from meshwright.models.transformers.miniature import Miniature
from meshwright.models.transformers.norms import use_lean_norms
from meshwright.models.transformers.outline import outline_of
from meshwright.models.transformers.recipe import Recipe
from meshwright.models.transformers.routing import AUX_LOSS_COEF, aux_loss_coef
from meshwright.models.transformers.scores import classifier_for, use_scores
from meshwright.models.transformers.stages import cut_stage
from meshwright.models.transformers.study import Study
from meshwright.models.transformers.towers import Towers, class_with_towers, text_parts
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Shard
from meshwright.weights.lazy import LazyTensor
from meshwright.weights.mappers import Mapper, Tensors
from meshwright.weights.source import Source

DIMENSIONS = ("tp", "pp", "cp", "ep")


class TransformersProvider(LanguageModelProvider):
    implementation = "transformers"
    supports = (*DIMENSIONS, "pp_split")
    splits_backward = False

    def __init__(
        self,
        config: dict[str, Any],
        source: Source | None,
        options: ModelOptions,
        changes: dict[str, Any],
        text_only: bool = False,
    ) -> None:
        """`changes` are the keys that the job gave. Towers are left out of a source, or if `text_only`."""
        super().__init__(config, source, options)
        refuse_quantized(config)
        self._settings, self._changes = transformers_config(config), changes
        known = known_keys(self._settings) | set(source.config if source else ()) | {AUX_LOSS_COEF}
        check_keys(changes, known - UNTRUSTED, self._settings.model_type)
        self._text_only = (text_only or source is not None) and class_with_towers(self._settings) is not None
        self.skeleton = construct(self._settings, self._text_only)
        """The plain Transformers model, on the meta device."""
        self._study = Study(self._settings, self.skeleton, options.seq_len, self._text_only)
        self._towers = (
            Towers(construct(self._settings, False, whole=True), self.skeleton) if self._text_only else None
        )
        self.left_out = self._towers.left_out() if self._towers else ()
        self.vocab_size, self.max_positions = (
            self._settings.get_text_config().vocab_size,
            self._study.max_positions,
        )

    @functools.cached_property
    def _classifier(self) -> Any:
        """With scores: the class that the weights are read and written as."""
        if self._towers:
            raise InputError(f"{self.describe()} has towers, and so cannot be a reward model yet.")
        return classifier_for(self._settings, self.skeleton)

    @property
    def _stored(self) -> Any:
        """The plain model whose weights this one has."""
        return self._classifier if self.options.scores else self.skeleton

    @property
    def output_layer(self) -> str:
        return text_parts(self.skeleton)[1]

    @property
    def vocabulary_weights(self) -> list[str]:
        table, layer = self.skeleton.get_input_embeddings(), self.skeleton.get_output_embeddings()
        wanted = [table.weight, *(getattr(layer, name, None) for name in ("bias", "weight"))]
        named = list(self.skeleton.named_parameters())
        return [name for tensor in wanted for name, weight in named if weight is tensor]

    def projections(self, module: Any) -> list[str]:
        if why := self._recipe.why_unknown:
            raise InputError(f"model.quantize cannot be used with {self.describe()}: {why}.")
        stacks = [
            f"{name}.{stack}"
            for name, owner in module.named_modules()
            if getattr(owner, "runs_adapters", False)
            for stack in stacks_of(owner)
        ]
        return [f"{name}.weight" for name in roundable_layers(module)] + stacks

    @property
    def _recipe(self) -> Recipe:
        return self._study.recipe

    @property
    def keeps_documents_apart(self) -> bool:
        return self._recipe.way != "rows"

    @property
    def supports_float8(self) -> bool:  # type: ignore[override]
        return self._recipe.way == "stream"  # Its kernels want a multiple of 16 tokens.

    @functools.cached_property
    def _experts(self) -> int:
        return self._study.experts

    @property
    def balancing(self) -> Balancing:  # type: ignore[override]
        kind, coefficient = (
            self.options.balancing,
            aux_loss_coef(self._study.text_keys | self.config, self._changes),
        )
        return Balancing(
            range(len(self._recipe.routers)),
            self._experts,
            self._study.top_k,
            aux_loss_coef=max(coefficient, 0) if kind == "aux_loss" else 0,
            bias_rate=self.options.balancing_bias_rate if kind == "bias" else None,
        )

    def check(self, layout: DistributedConfig) -> None:
        name, recipe = type(self._stored).__name__, self._recipe
        if not recipe.is_causal:
            raise InputError(
                f"{name} lets a token see later ones with this config, so it cannot "
                "be trained as a causal language model. An encoder needs model.config.is_decoder=true."
            )
        if self.options.check and not recipe.ignores_padding:
            raise InputError(
                f"{name} gives a row other logits in a padded batch than alone, so its gradients would "
                "depend on the micro-batches. To train it all the same, set model.check=false."
            )
        for dimension in DIMENSIONS:
            if (degree := getattr(layout, dimension)) > 1 and (why := self._study.why_not(dimension, layout)):
                raise Unfit(
                    f"distributed.{dimension}={degree} is not supported by {self.describe()}: {why}. Give "
                    "its ranks to dp_shard, or see what `meshwright inspect` offers.",
                    why,
                )
        self._check_balancing()
        if self.options.float8:
            require_torchao()

    def _check_balancing(self) -> None:
        routers = self._recipe.routers
        if self.options.balancing == "bias" and not (routers and all(router.bias for router in routers)):
            lacking = "a balancing bias of its own" if routers else "experts"
            raise InputError(f"model.balancing='bias' needs a model with {lacking}; leave it out.")
        if not routers and (self._changes.get("output_router_logits") or AUX_LOSS_COEF in self._changes):
            raise InputError(
                f"model.config asks for a balancing loss, but {self.describe()} shows no router."
            )

    def build(self, stage: Stage, runtime: Runtime) -> nn.Module:
        recipe, head = self._recipe, self.make_head(runtime)
        model = construct(self._settings, self._text_only, recipe.attention)
        if recipe.chunks_loss:
            size = model.get_output_embeddings().out_features
            head = replace(head, vocab_size=size, scale=recipe.logit_scale, cap=recipe.logit_cap)
        if head.kernels.attention is flash_attention and recipe.way == "stream":
            activate_newest_flash(runtime.device, self._study.head_size)
        layers = self._study.stage_layers(runtime.layout)[stage.index] if stage.count > 1 else None
        assemble(model, recipe, head, self.balancing, stage, layers)
        model.uses_dropout, model.max_positions = self.options.dropout, self.max_positions
        if self.options.scores:
            use_scores(model, self._classifier.score.in_features, stage.is_last)
        return model.train()

    def parallelize(self, module: Any, runtime: Runtime) -> None:
        linear, float8 = module.language_head.kernels.linear, self.options.float8
        if not self._recipe.why_unknown:
            use_lean_norms(module)
            use_products(module, linear, float8_linear(float8, runtime.device, linear) if float8 else None)
        split(module, self._study.styles(runtime.mesh.tp.size))
        if module.stage.count > 1:
            _, needs_embedding = self._study.pipeline(self._study.stage_layers(runtime.layout))
            cut_stage(module, needs_embedding, runtime.device, runtime.dtype)

    def stand_in(self, layout: DistributedConfig) -> StandIn | None:
        if self._recipe.why_unknown:
            return None
        miniature = self._study.miniature(layout.tp, layout.ep)
        rows = functools.partial(miniature.rows, packed=self.keeps_documents_apart)
        return StandIn(_MiniatureProvider(self, miniature), rows, miniature.gradients)

    def outline(self, lora: LoraConfig | None) -> Outline:
        return outline_of(self.describe(), self._study, lora, self.check)

    def notes(self, layout: DistributedConfig) -> list[str]:
        return self._study.notes(layout)

    def flops_per_token(self, seq_len: int) -> float | None:
        return sum(self._study.block_flops) + self._study.head_flops if self._study.blocks else None

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        if self._recipe.routers and self.options.balancing != "none":  # The first release balanced nothing.
            identity["model.balancing"] = self.options.balancing
            identity["model.balancing_bias_rate"] = self.options.balancing_bias_rate
            identity["model aux_loss_coef"] = self.balancing.aux_loss_coef
        return identity

    def pretrained_tensors(self) -> dict[str, LazyTensor]:
        if self.source is None:
            return {}
        if self._towers is None:
            return weights.pretrained_tensors(self.source, self._stored, self.grow, *self.replaced)
        return self._towers.text_tensors(self.source, self.grow)

    def load(self, shards: Sequence[Shard], runtime: Runtime) -> Collection[str]:
        """Buffers that no file holds do not need the source, which may be gone."""
        saved = self._stored.state_dict()
        return super().load(shards, runtime) if any(shard.name in saved for shard in shards) else ()

    def exported_tensors(self, trained: Tensors) -> Tensors:
        if self._towers is None or self.source is None:
            return super().exported_tensors(trained)
        return self._towers.join(trained, self.source.tensors())

    def name_in_source(self, name: str) -> str:
        return self._towers.whole_name(name) if self._towers else name

    def initialize(self, shard: Shard, seed: int) -> None:
        shard.local.copy_(weights.initial_tensor(self._stored, shard.name, seed)[shard.box.slices])

    def mapper(self) -> Mapper:
        return weights.TransformersMapper(self._stored)

    def describe(self) -> str:
        return f"Transformers' {type(self.skeleton).__name__}"

    def architecture(self) -> dict[str, Any]:
        return {f"model.config.{key}": value for key, value in trusted(self.config).items()}


class _MiniatureProvider(TransformersProvider):
    """The miniature, run with the recipe, the cuts and the splits of the model that it stands for."""

    _miniature: Miniature

    def __init__(self, whole: TransformersProvider, miniature: Miniature) -> None:
        options = replace(
            whole.options,
            compile=False,
            float8=None,
            balancing="none",
            dropout=miniature.trains,
            scores=False,
            new_tokens=None,
        )
        vars(self).update(vars(whole))  # It shares the whole model's study.
        self.options, self.source, self._towers, self._miniature = options, None, None, miniature
        self._settings, self.skeleton, self.vocab_size = (
            miniature.settings,
            miniature.on_meta(),
            miniature.vocab_size,
        )
        self._experts = Study(miniature.settings, self.skeleton, options.seq_len, self._text_only).experts

    @functools.cached_property
    def _recipe(self) -> Recipe:
        return self._study.recipe_for(self._settings)

    def pretrained_tensors(self) -> dict[str, LazyTensor]:
        saved = self.skeleton.state_dict()
        return {
            name: LazyTensor.of(tensor) for name, tensor in self._miniature.tensors.items() if name in saved
        }
