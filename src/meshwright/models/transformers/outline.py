"""The `Outline` of a Transformers model, from its meta copy. The cuts are those that tp 2 would make."""

import re
from collections.abc import Callable
from typing import Any

from meshwright.config import DistributedConfig
from meshwright.config.lora import LoraConfig
from meshwright.models.lora.layers import add_adapters
from meshwright.models.spec.architecture import Sizes
from meshwright.models.spec.outline import Outline
from meshwright.models.spec.parameters import Cut, Parameter
from meshwright.models.transformers import private
from meshwright.models.transformers.construct import construct
from meshwright.models.transformers.narrow import KEY_HEADS, sizes
from meshwright.models.transformers.study import Study
from meshwright.models.transformers.tensor import make_projection

_INNER = re.compile(r"intermediate_size|n_inner|ffn_dim|ffn_hidden_size")


def outline_of(
    name: str, study: Study, lora: LoraConfig | None, check: Callable[[DistributedConfig], None]
) -> Outline:
    model, recipe = construct(study.settings, study.text_only), study.recipe
    if lora is not None:
        for module in filter(private.is_experts, model.modules()):
            module.runs_adapters = recipe.runs_experts
        add_adapters(model, lora)
    styles = {} if study.why_not("tp", DistributedConfig(tp=2)) else study.styles(2)
    cuts, shapes = _cuts(model, styles, recipe.runs_experts), {}
    for key, weight in model.named_parameters():
        owner = model.get_submodule(key.rpartition(".")[0])
        shapes[key] = tuple(weight.shape[::-1] if getattr(owner, "transposed", False) else weight.shape)

    ends = [
        getattr(end, "weight", None) for end in (model.get_input_embeddings(), model.get_output_embeddings())
    ]
    tables = [key for key, weight in model.named_parameters() if any(weight is end for end in ends)]
    cuts |= dict.fromkeys(tables, "rows" if recipe.chunks_loss else None)
    found = [Parameter(key, shape, cuts.get(key)) for key, shape in shapes.items()]
    layers = [[p for p in found if recipe.block_of(p.name) == index] for index in range(len(study.blocks))]
    paired = [key for key, style in styles.items() if style == "rows"]
    return Outline(
        name,
        _sizes(study, layers, tied=len(tables) == 1),
        layers,
        [p for p in found if p.name in tables],
        [p for p in found if p.name not in tables and recipe.block_of(p.name) is None],
        study.block_flops,
        study.head_flops,
        check,
        study.notes,
        why_not_packed=recipe.why_unknown or recipe.why_not_stream if recipe.way == "rows" else None,
        is_specialised=False,
        splits_heads=any(re.search(r"att(n|ention)|o_proj", key) for key in paired),
        splits_feed_forward=any(not re.search(r"att(n|ention)|o_proj", key) for key in paired),
    )


def _cuts(model: Any, styles: dict[str, Any], has_ep: bool) -> dict[str, Cut]:
    """An outline names a cut by the side of the matrix, where a style names it by the side of the product."""
    cuts: dict[str, Cut] = {}
    for name, style in styles.items():
        make_projection(layer := model.get_submodule(name), None)  # type: ignore[arg-type]
        cut: Cut = "columns" if style == "rows" else "rows"
        cut = "gathered" if style == "gathered" else "kv" if name.endswith(("k_proj", "v_proj")) else cut
        cuts |= {f"{name}.{weight}": cut for weight in layer.cuts(style)}
    for name, module in model.named_modules():
        if has_ep and private.is_experts(module):
            cuts |= {key: "ep" for key, _ in module.named_parameters(prefix=name)}
    return cuts


def _sizes(study: Study, layers: list[list[Parameter]], tied: bool) -> Sizes:
    keys, hidden = study.text_keys, study.hidden_size
    sparse = tuple(index for index, layer in enumerate(layers) if any(p.cut == "ep" for p in layer))
    down = [p.shape for layer in layers for p in layer if p.cut == "ep" and p.name.endswith("down_proj")]
    return Sizes(
        vocab_size=keys["vocab_size"],
        hidden_size=hidden,
        intermediate_size=next(sizes(keys, _INNER), 4 * hidden),
        layers=len(layers),
        heads=study.heads,
        kv_heads=next(sizes(keys, KEY_HEADS), study.heads),
        head_dim=study.head_size,
        tied=tied,
        windows=tuple(1 if window == 0 else window for window in study.windows),
        qk_norm=any(".q_norm." in p.name for layer in layers for p in layer),
        sparse_layers=sparse,
        experts=study.experts if sparse else 0,
        top_k=study.top_k,
        expert_size=down[0][1] * down[0][2] // hidden if down else 0,
    )
