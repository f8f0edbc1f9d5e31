"""Choosing how tp splits each linear layer, by trying it on a miniature in one process.

A module is run as one rank would run it, with each collective's result taken from the unsplit run. If its
output is still right, the split is. The model's own tp plan is tried first, then the usual pattern, in which
all layers but the last are split by columns. Failing those, each layer gathers its output.
"""

import contextlib
import fnmatch
import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.config.batches import share
from meshwright.models.transformers import trials
from meshwright.models.transformers.assemble import use_products
from meshwright.models.transformers.miniature import Miniature
from meshwright.models.transformers.recipe import Recipe
from meshwright.models.transformers.tensor import Style, projections
from meshwright.models.transformers.trials import Seen, is_close
from meshwright.runtime.mesh import Axis
from meshwright.runtime.private import map_tensors

_PLAN_STYLES: dict[str, Style] = {"colwise": "columns", "unit_colwise": "columns", "rowwise": "rows"}
_KEYS_AND_VALUES = ("k_proj", "v_proj")


@functools.lru_cache(8)
@trials.trying()
def find_styles(miniature: Miniature, recipe: Recipe, tp: int) -> dict[str, Style]:
    """The style of each layer that can be split. The others stay whole on every rank."""
    model = trials.build(miniature, recipe)
    use_products(model, torch.nn.functional.linear)
    rows = {key: values[-1:] for key, values in miniature.rows(0, packed=False).items()}
    seen = trials.watch(model, lambda: trials.run_stages([model], rows))
    layers, routers = projections(model), tuple(f"{router.module}." for router in recipe.routers)
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    layers = {name: layer for name, layer in layers.items() if uses[layer.weight] == 1}  # Ties stay whole.
    by_owner = defaultdict(list)
    for name in (name for name in seen if name in layers and not f"{name}.".startswith(routers)):
        owner = name.rpartition(".")[0]
        while owner and owner not in seen:  # A list or a dict of modules is never called.
            owner = owner.rpartition(".")[0]
        by_owner[owner].append(name)

    plan, styles = model.config.get_text_config().base_model_tp_plan or {}, dict[str, Style]()
    for owner, names in by_owner.items():
        holds = functools.partial(_holds, model, seen, owner, tp)
        gathered: list[dict[str, Style]] = [
            {name: "gathered"} for name in names if layers[name].outputs >= tp
        ]
        if owner and (paired := next(filter(holds, _pairings(names, plan)), None)):
            styles |= paired
        elif owner:
            styles |= {name: style for one in filter(holds, gathered) for name, style in one.items()}
    return styles


def _pairings(names: list[str], plan: Mapping[str, str]) -> Iterator[dict[str, Style]]:
    """`names` are a module's layers, in the order in which it calls them."""
    planned = {
        name: _PLAN_STYLES[style]
        for name in names
        for pattern, style in plan.items()
        if style in _PLAN_STYLES and fnmatch.fnmatchcase(name, f"*{pattern}")
    }
    usual: dict[str, Style] = {**dict.fromkeys(names[:-1], "columns"), names[-1]: "rows"}
    for styles in (planned, usual):
        if len(set(styles.values())) == 2:
            yield styles
            if any(name.endswith(_KEYS_AND_VALUES) for name in styles):  # There may be too few key heads.
                yield {name: style for name, style in styles.items() if not name.endswith(_KEYS_AND_VALUES)}


def _holds(model: nn.Module, seen: dict[str, Seen], owner: str, tp: int, styles: dict[str, Style]) -> bool:
    try:
        return all(_holds_on(model, seen, owner, Axis("tp", rank, tp), styles) for rank in (0, tp - 1))
    except Exception:  # Shapes that do not fit fail in many ways.
        return False


def _holds_on(
    model: nn.Module, seen: dict[str, Seen], owner: str, tp: Axis, styles: dict[str, Style]
) -> bool:
    module: Any = model.get_submodule(owner)
    parts, inputs_are_right = {}, []

    def own(whole: Tensor, dim: int) -> Tensor:
        mine = share(whole.shape[dim], tp.size, tp.rank)
        return whole.narrow(dim, mine.start, len(mine))

    def replay(name: str, x: Tensor) -> Tensor:
        whole = seen[name].args[0]
        inputs_are_right.append(is_close(x, own(whole, -1) if styles[name] == "rows" else whole, 1e-5))
        return seen[name].output.clone()

    with contextlib.ExitStack() as stack:
        for name, style in styles.items():
            layer: Any = model.get_submodule(name)
            for weight, dim in layer.cuts(style).items():
                parts[f"{name}.{weight}".removeprefix(f"{owner}.")] = own(getattr(layer, weight), dim)
            if style != "columns":
                layer.forward = functools.partial(replay, name)
                stack.callback(delattr, layer, "forward")
            if style == "rows":
                (parent := model.get_submodule(name.rpartition(".")[0])).head_share = tp  # type: ignore[assignment]
                stack.callback(delattr, parent, "head_share")
        args, kwargs = map_tensors(torch.clone, (seen[owner].args, seen[owner].kwargs))
        output = torch.func.functional_call(module, parts, args, kwargs, tie_weights=False)
    return all(inputs_are_right) and is_close(output, seen[owner].output, 1e-5)
