"""Working out a model's `Recipe` by running its miniature. A step is kept if plain Transformers agrees."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from meshwright.models.provider import Stage
from meshwright.models.transformers import attention, private, trials
from meshwright.models.transformers.call import first_tensor, hidden_of, with_hidden
from meshwright.models.transformers.families import family_of
from meshwright.models.transformers.miniature import Miniature
from meshwright.models.transformers.narrow import EXPERTS, EXPERTS_PER_TOKEN, ROW_LENGTH, sizes
from meshwright.models.transformers.recipe import Recipe, Router
from meshwright.models.transformers.routing import choices_in
from meshwright.models.transformers.stages import cut_stage
from meshwright.models.transformers.trials import Seen, is_close, reason_of
from meshwright.parallel.blocks import repeated_blocks
from meshwright.parallel.context import TokenShare, share_tokens
from meshwright.runtime.mesh import Axis
from meshwright.runtime.private import map_tensors, tensors_in

_DIFFERS = "its results differ from those of each document alone"


@functools.lru_cache(2)
@trials.trying()
def find_recipe(miniature: Miniature) -> Recipe:
    attention.register()
    ids = miniature.documents(0)[-1]
    seen = trials.watch(miniature.plain, lambda: miniature.run_alone(ids))
    before, after = (miniature.run_alone(tokens)[:12] for tokens in (ids, np.append(ids[:12], ids[:11:-1])))
    if not is_close(after, before):
        return Recipe(is_causal=False)
    recipe = _choose_way(miniature, _structure(miniature, seen))
    if not recipe.ignores_padding:
        return recipe
    if fit := trials.fit_head(miniature.on_meta(), recipe):
        recipe = _if_right(miniature, recipe, chunks_loss=True, logit_scale=fit[0], logit_cap=fit[1])
    if any(map(private.is_experts, miniature.plain.modules())):
        recipe = _if_right(miniature, recipe, runs_experts=True)
    if recipe.way != "stream":
        return replace(recipe, why_not_cp=recipe.why_not_stream)
    if _fault(miniature, recipe, trials.as_two_cp_ranks):
        return replace(recipe, why_not_cp="it reads the order of its tokens from their places in the input")
    return recipe


def _fault(miniature: Miniature, recipe: Recipe, divide: Any = share_tokens) -> str | None:
    try:
        return None if trials.agrees(miniature, trials.build(miniature, recipe), divide) else _DIFFERS
    except Exception as error:  # A model that cannot be run so fails in any way.
        return _why_unsuited(error)


def _why_unsuited(error: Exception) -> str:
    reason = reason_of(error)
    if "Window" in reason or "Documents" in reason or attention.NAME in reason:
        return "it computes attention or its mask by itself"
    return reason if isinstance(error, attention.Unsuited) else f"it fails on a flat stream ({reason})"


def _if_right(miniature: Miniature, recipe: Recipe, **changes: Any) -> Recipe:
    return recipe if _fault(miniature, changed := replace(recipe, **changes)) else changed


def _choose_way(miniature: Miniature, recipe: Recipe) -> Recipe:
    """The first way that is right."""
    flat = replace(recipe, way="stream", attention=attention.NAME)
    try:
        flat = replace(flat, mixers=tuple(_mixers(miniature, flat)))
        fault = _fault(miniature, flat)
    except Exception as error:  # As in `_fault`.
        fault = _why_unsuited(error)
    if fault is None:
        return flat
    recipe = replace(recipe, why_not_stream=fault)
    for way, function in (("packed rows", None), ("rows", None), ("rows", "eager")):
        if not _fault(miniature, other := replace(recipe, way=way, attention=function)):  # type: ignore[arg-type]
            return other
    return replace(recipe, ignores_padding=False)


def _structure(miniature: Miniature, seen: dict[str, Seen]) -> Recipe:
    model = miniature.plain
    lists = [
        (len(list(module.parameters())), name)
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and f"{name}.0" in seen
    ]
    stack = max(lists, default=(0, ""))[1]
    output = seen[f"{stack}.0"].output if stack else None
    recipe = Recipe(stack=stack, block_outputs=len(output) if isinstance(output, tuple | list) else 0)
    return replace(recipe, routers=tuple(_routers(miniature, seen)), shared_states=_shared(miniature, stack))


def _shared(miniature: Miniature, stack: str) -> tuple[tuple[Any, int], ...]:
    if not (argument := family_of(miniature.settings.get_text_config().model_type).shared_states):
        return ()
    found: dict[Any, int] = {}

    def note(index: int, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        found.update(dict.fromkeys((kwargs.get(argument) or {}).keys() - found.keys(), index))

    model = miniature.copy("eager")
    for index, block in enumerate(model.get_submodule(stack)):
        block.register_forward_hook(functools.partial(note, index), with_kwargs=True)
    model(input_ids=torch.from_numpy(miniature.documents(0)[0][None]), use_cache=False)
    return tuple(sorted(found.items()))


def _routers(miniature: Miniature, seen: dict[str, Seen]) -> Iterator[Router]:
    """A router is the module that last returned a score for each token and expert, before the experts ran."""
    model, names = miniature.plain, list(seen)
    layers = [name for name in names if private.is_experts(model.get_submodule(name))]
    for experts in layers:
        call, count = seen[experts], len(model.get_submodule(experts).down_proj)
        choices, earlier = choices_in(call.args, call.kwargs), names[: names.index(experts)][::-1]
        earlier = [name for name in earlier if name.startswith(experts.rpartition(".")[0] + ".")]
        choosing = [n for n in earlier if any(_is_like(t, choices) for t in tensors_in(seen[n].output))]
        found = [(n, i) for n in choosing for i in _scores(seen[n], range(count, 2 * count))]
        found += [(n, i) for n in earlier for i in _scores(seen[n], [count])]
        if found:
            yield _router(model, seen, *found[0], experts, count)
    count = max(sizes(miniature.keys, EXPERTS), default=0)
    if not layers and any(sizes(miniature.keys, EXPERTS_PER_TOKEN)):  # They lack the experts interface.
        for name in (name for name in names if name.endswith(".router")):
            for index in _scores(seen[name], [count])[-1:]:
                yield _router(model, seen, name, index, None, count)


def _is_like(tensor: Tensor, other: Tensor) -> bool:
    return tensor.numel() == other.numel() and tensor.dtype == other.dtype


def _scores(call: Seen, widths: Sequence[int]) -> list[int]:
    return [
        index
        for index, tensor in enumerate(tensors_in(call.output))
        if tensor.is_floating_point()
        and tensor.shape[:-1].numel() == ROW_LENGTH
        and tensor.shape[-1] in widths
    ]


def _router(
    model: Any, seen: dict[str, Seen], name: str, index: int, experts: str | None, count: int
) -> Router:
    parent = model.get_submodule(path := name.rpartition(".")[0])
    tensors = parent.state_dict(prefix=f"{path}.", keep_vars=True).items()
    biases = [key for key, t in tensors if "bias" in key and t.numel() == count and not t.requires_grad]
    gives_logits = bool((tensors_in(seen[name].output)[index] < 0).any())
    return Router(name, index, gives_logits, experts, biases[0] if len(biases) == 1 else None)


def _mixers(miniature: Miniature, recipe: Recipe) -> Iterator[str]:
    """The parts of blocks that pass a token on to later ones, even when attention does not."""
    model, ids = trials.build(miniature, recipe), miniature.documents(0)[-1][None]
    rows = {
        "input_ids": ids,
        "position_ids": np.arange(ROW_LENGTH)[None],
        "attention_mask": np.ones_like(ids),
    }

    def each_alone(lengths: np.ndarray, axis: Axis, multiple: int) -> TokenShare:
        return share_tokens(np.ones(lengths.sum(), np.int64), axis, multiple)

    seen = trials.watch(model, lambda: trials.run_stages([model], rows, each_alone))
    names, routers = (
        {module: name for name, module in model.named_modules()},
        [r.module for r in recipe.routers],
    )
    for part in (part for block in repeated_blocks(model) for part in _children(block)):
        if (call := seen.get(name := names[part])) is None:
            continue
        args, kwargs = map_tensors(torch.clone, (call.args, call.kwargs))
        x, output = hidden_of(args, kwargs), next(iter(tensors_in(call.output)), None)
        if not all(isinstance(t, Tensor) and t.shape[:2] == model.calls.current.shape for t in (x, output)):
            continue
        x[:, 3] = x[:, 3].flip(-1)
        args, kwargs = with_hidden(x, args, kwargs)
        if not is_close(first_tensor(part(*args, **kwargs))[:, 4:], first_tensor(call.output)[:, 4:], 1e-5):
            if any(router.startswith(f"{name}.") for router in routers):
                raise attention.Unsuited("its experts lie inside a layer that mixes tokens")
            yield name


def _children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


@functools.lru_cache(16)
@trials.trying()
def try_pipeline(miniature: Miniature, cuts: tuple[range, ...]) -> tuple[str | None, bool]:
    """Why the stages with these layers are not the whole model, if so; and whether each needs the embedding.

    They do the same arithmetic in the same order, so the smallest difference is a fault.
    """
    recipe = find_recipe(miniature)
    weights = miniature.plain.named_parameters(remove_duplicate=False)
    places = {(weight, recipe.block_of(name)) for name, weight in weights}
    if len(places) > len({weight for weight, _ in places}):
        return "its blocks share weights", False
    rows, fault = miniature.rows(0, recipe.way != "rows"), None
    expected = trials.run_stages([trials.build(miniature, recipe)], rows)
    for needs_embedding in (False, True):
        try:
            stages = [trials.build(miniature, recipe, Stage(i, len(cuts)), cut) for i, cut in enumerate(cuts)]
            for stage in stages:
                cut_stage(stage, needs_embedding, trials.CPU, torch.float32)
            if is_close(trials.run_stages(stages, rows), expected, 1e-7):
                return None, needs_embedding
            fault = "its blocks pass more than their hidden states to later ones"
        except Exception as error:  # As in `_fault`.
            fault = f"its blocks need more from earlier ones than their hidden states ({reason_of(error)})"
    return fault, False
