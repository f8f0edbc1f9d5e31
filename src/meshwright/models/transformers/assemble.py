"""Applying a `Recipe` to a plain Transformers model, in place."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from meshwright.models.language.balancing import Balancing
from meshwright.models.language.head import Head
from meshwright.models.provider import Stage
from meshwright.models.transformers import blocks, private, tensor
from meshwright.models.transformers.by_document import mix_by_document, rope_thresholds, rotate_by_document
from meshwright.models.transformers.call import Calls
from meshwright.models.transformers.experts import ExpertRunner
from meshwright.models.transformers.families import family_of
from meshwright.models.transformers.model import causal_class
from meshwright.models.transformers.recipe import Recipe
from meshwright.models.transformers.routing import Routers, keep_as_buffer
from meshwright.parallel.blocks import Part, repeated_blocks
from meshwright.runtime.mesh import Axis


def assemble(
    model: Any, recipe: Recipe, head: Head, balancing: Balancing, stage: Stage, layers: range | None
) -> Any:
    """Make the model a `CausalModel`. It still has all blocks; a stage will keep only its `layers`."""
    mesh, calls = head.mesh, Calls()
    model.__class__ = causal_class(model.__class__)
    model.recipe, model.stage, model.own_layers, model.mesh, model.calls = recipe, stage, layers, mesh, calls
    model.language_head, model.uses_dropout = replace(head, mesh=replace(mesh, tp=Axis())), False

    special: dict[nn.Module, list[Part]] = {}
    for module in model.modules():
        if recipe.runs_experts and private.is_experts(module):
            special[module] = ExpertRunner(module, head.kernels, mesh).traced_parts
        elif any(rope_thresholds(module)):
            rotate_by_document(module, calls)
            special[module] = []
    for mixer in map(model.get_submodule, recipe.mixers):
        mix_by_document(mixer, calls)
        special[mixer] = [(mixer, "forward")]
    routers = {
        index: router
        for index, router in enumerate(recipe.routers if balancing.layers else ())
        if layers is None or recipe.block_of(router.module) in layers
    }
    for router in routers.values():
        for module in map(model.get_submodule, filter(None, (router.module, router.experts))):
            special.setdefault(module, [] if private.is_experts(module) else blocks.whole_part(module))
        if router.bias and balancing.bias_rate is not None:
            keep_as_buffer(model, router.bias)
    model.routers = Routers(model, routers, balancing, calls, mesh.sequence)

    argument = family_of(model.config.get_text_config().model_type).shared_states
    for block in repeated_blocks(model):
        if recipe.way == "stream":
            blocks.give_documents(block, calls, head.kernels)
        if argument and recipe.shared_states:
            blocks.return_shared_states(block, calls, argument)
        if any(module in special for module in block.modules()):
            blocks.run_in_parts(block, calls, special)
    return model


def use_products(model: Any, plain: tensor.Linear, float8: tensor.Linear | None = None) -> None:
    """Give the blocks' linear layers their kernel."""
    inexact = roundable_layers(model)
    for name, layer in tensor.projections(model).items():
        tensor.make_projection(layer, float8 or plain if name in inexact else plain)


def roundable_layers(model: Any) -> list[str]:
    """The blocks' linear layers, without those of routers and recurrent layers, which must stay exact."""
    exact = tuple(f"{name}." for name in (*model.recipe.mixers, *(r.module for r in model.recipe.routers)))
    return [name for name in tensor.projections(model) if not f"{name}.".startswith(exact)]


def split(model: Any, styles: Mapping[str, tensor.Style]) -> None:
    """Split the layers and the vocabulary over tp, and the experts over ep."""
    mesh = model.mesh
    tensor.split_layers(model, styles, mesh.tp)
    if mesh.tp.size > 1 and model.recipe.chunks_loss and tensor.can_split_vocabulary(model):
        tensor.split_vocabulary(model, mesh.tp)
        model.language_head = replace(model.language_head, mesh=mesh)
    for module in model.modules():
        if model.recipe.runs_experts and private.is_experts(module):
            module.runner.split()
