"""What is known of one Transformers model, each part worked out when it is first asked for."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import nn

from meshwright.config import DistributedConfig
from meshwright.config.distributed import divisors, either
from meshwright.errors import list_names
from meshwright.models.lora.layers import is_transposed
from meshwright.models.spec.layout import split_layers
from meshwright.models.spec.parameters import mean_keys
from meshwright.models.transformers import private, trials
from meshwright.models.transformers.construct import construct
from meshwright.models.transformers.discover import find_recipe, try_pipeline
from meshwright.models.transformers.miniature import Miniature, miniature_of
from meshwright.models.transformers.narrow import (
    EXPERTS,
    EXPERTS_PER_TOKEN,
    HIDDEN,
    has_dynamic_rope,
    is_noise,
    main_heads,
    narrow,
    sizes,
)
from meshwright.models.transformers.recipe import Recipe
from meshwright.models.transformers.tensor import Style
from meshwright.models.transformers.tp_styles import find_styles


class Study:
    def __init__(self, settings: Any, skeleton: Any, seq_len: int, text_only: bool) -> None:
        """`skeleton` is the plain model on the meta device. The job's rows have `seq_len` positions."""
        self.settings, self.skeleton, self.seq_len, self.text_only = settings, skeleton, seq_len, text_only
        self.text_keys = settings.get_text_config().to_dict()

    @trials.trying()
    def miniature(self, tp: int = 1, ep: int = 1) -> Miniature:
        return miniature_of(narrow(self.settings.to_dict(), self.seq_len, tp, ep), self.text_only)

    @cached_property
    def _small(self) -> Miniature:
        return self.miniature()

    @cached_property
    def small_recipe(self) -> Recipe:
        """That of the miniature."""
        try:
            return find_recipe(self._small)
        except Exception as error:  # The model may need an accelerator, or sizes that were not recognised.
            return Recipe(why_unknown=f"a narrow copy of it does not run ({trials.reason_of(error)})")

    @cached_property
    def recipe(self) -> Recipe:
        return self.recipe_for(self.settings)

    @trials.trying()
    def recipe_for(self, settings: Any) -> Recipe:
        """The recipe at another width, on which the logits' scale may depend."""
        recipe = self.small_recipe
        if recipe.chunks_loss and (fit := trials.fit_head(construct(settings, self.text_only), recipe)):
            return replace(recipe, logit_scale=fit[0], logit_cap=fit[1])
        return replace(recipe, chunks_loss=False)

    def styles(self, tp: int) -> dict[str, Style]:
        styles = find_styles(self.miniature(tp), self.small_recipe, tp) if tp > 1 else {}
        if not any(is_noise(key, value) for key, value in self.text_keys.items()):
            return styles
        # Dropout on uneven shares would take the ranks' generators apart, and with them all later masks.
        uneven = {
            name.rpartition(".")[0]
            for name, style in styles.items()
            if style == "rows" and self._inputs(name) % tp
        }
        return {name: "gathered" if name.rpartition(".")[0] in uneven else s for name, s in styles.items()}

    def _inputs(self, name: str) -> int:
        layer = self.skeleton.get_submodule(name)
        return layer.weight.shape[not is_transposed(layer)]

    def pipeline(self, cuts: Sequence[range]) -> tuple[str | None, bool]:
        """Why the model cannot be cut so, if it cannot; and whether later stages need the embedding."""
        return try_pipeline(self._small, tuple(cuts))

    @cached_property
    def experts(self) -> int:
        """How many each sparse layer has."""
        counts = [len(m.down_proj) for m in self.skeleton.modules() if private.is_experts(m)]
        return math.gcd(*counts) if counts else max(sizes(self.text_keys, EXPERTS), default=0)

    @property
    def top_k(self) -> int:
        return next(sizes(self.text_keys, EXPERTS_PER_TOKEN), 1)

    @property
    def max_positions(self) -> int | None:
        text, table = self.settings.get_text_config(), self.skeleton.get_input_embeddings()
        limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
        if not limit or limit < 0 or has_dynamic_rope(self.text_keys):
            return None
        for module in self.skeleton.modules():  # RoBERTa counts its positions from the padding id.
            if isinstance(module, nn.Embedding) and module is not table and module.num_embeddings == limit:
                return limit if module.padding_idx is None else limit - module.padding_idx - 1
        return limit

    @property
    def blocks(self) -> Sequence[Any]:
        return self.skeleton.get_submodule(self.recipe.stack) if self.recipe.stack else ()

    @cached_property
    def windows(self) -> list[int | None]:
        """For each block, how many tokens its attention sees; None for all, and 0 if it has none."""
        window, kinds = self.text_keys.get("sliding_window"), self.text_keys.get("layer_types") or ()
        if len(kinds) != len(self.blocks):
            return [window or None] * len(self.blocks)
        by_kind = {
            "sliding_attention": window,
            "linear_attention": 0,
            "conv": 0,
            "mamba": 0,
            "moe": 0,
            "mlp": 0,
        }
        return [by_kind.get(kind) for kind in kinds]

    @cached_property
    def heads(self) -> int:
        return main_heads(self.text_keys)

    @cached_property
    def head_size(self) -> int:
        return self.text_keys.get("head_dim") or self.hidden_size // self.heads

    @property
    def hidden_size(self) -> int:
        return next(sizes(self.text_keys, HIDDEN), 0)

    @cached_property
    def block_flops(self) -> list[float]:
        """Each block's forward and backward for one token."""
        flops = []
        for block, window in zip(self.blocks, self.windows, strict=True):
            used = sum(
                weight.numel() * (self.top_k / self.experts if self._is_stacked(name, weight) else 1)
                for name, weight in block.named_parameters()
                if weight.ndim > 1
            )
            flops.append(
                6 * used
                + (12 * self.heads * self.head_size * mean_keys(window, self.seq_len) if window != 0 else 0)
            )
        return flops

    def _is_stacked(self, name: str, weight: Any) -> bool:
        return self.experts > 1 and ".experts." in f".{name}" and len(weight) % self.experts == 0

    @property
    def head_flops(self) -> float:
        return (
            6
            * getattr(
                self.skeleton.get_output_embeddings(), "weight", self.skeleton.get_input_embeddings().weight
            ).numel()
        )

    def stage_layers(self, layout: DistributedConfig) -> list[range]:
        return split_layers(self.block_flops, layout, self.head_flops)

    def why_not(self, dimension: str, layout: DistributedConfig) -> str | None:
        """Why the model cannot take this dimension of the layout, or None if it can."""
        recipe = self.recipe
        if recipe.why_unknown or dimension == "cp":
            return recipe.why_unknown or recipe.why_not_cp
        if dimension == "ep":
            if not recipe.runs_experts:
                return (
                    "its experts lack Transformers' experts interface"
                    if recipe.routers
                    else "it has no experts"
                )
            if self.experts % layout.ep:
                return f"its {self.experts} experts divide only by {either(divisors(self.experts))}"
            return None
        if dimension == "tp":
            try:
                return None if self.styles(layout.tp) else "none of its linear layers can be split"
            except Exception as error:  # As in `small_recipe`.
                return f"a narrow copy of it does not run ({trials.reason_of(error)})"
        if not self.blocks:
            return "it has no list of blocks"
        cuts = self.stage_layers(layout)
        return self.pipeline(cuts)[0] if cuts[-1] else "its last stage needs a block"

    def notes(self, layout: DistributedConfig) -> list[str]:
        """Where the layout saves less than its degrees suggest, or the model goes unchecked."""
        recipe, notes = self.recipe, []
        if recipe.why_unknown:
            return [f"The model is not checked against plain Transformers, since {recipe.why_unknown}."]
        if gathered := [name for name, style in self.styles(layout.tp).items() if style == "gathered"]:
            notes.append(
                f"tp gathers the output of {self._kinds(gathered)}. That splits their weights, but saves "
                "little memory for activations, and adds a collective after each."
            )
        if layout.cp > 1 and recipe.mixers:
            notes.append(
                f"Under cp every rank computes {self._kinds(recipe.mixers)} on whole documents, so cp saves "
                "little time and memory there."
            )
        return notes

    def _kinds(self, names: Iterable[str]) -> str:
        """Modules' names within their blocks."""
        return list_names({name.removeprefix(f"{self.recipe.stack}.").partition(".")[2] for name in names}, 6)
