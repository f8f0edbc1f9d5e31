"""The weights of a Transformers model, one tensor at a time: from its files, or from its own initialiser."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from meshwright.errors import InputError
from meshwright.models.transformers import private
from meshwright.runtime.fit import check_fit
from meshwright.runtime.shards import Box
from meshwright.weights.lazy import LazyTensor
from meshwright.weights.load import saved_shapes, tie, tied_names
from meshwright.weights.mappers import Change, Mapper, Tensors
from meshwright.weights.source import Source

# Buffers that older releases saved, and that are computed now.
_STALE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.masked_bias$", r"\.(attn|attention)\.bias$")


@dataclass(frozen=True, eq=False)
class TransformersMapper(Mapper):
    """The conversions that Transformers lists for a model, such as fusing experts, made lazy.

    A renamed tensor is read by the box. A converted one is computed whole, from the tensors that it needs.
    """

    model: Any
    reverse: bool = False

    def changes(self, tensors: Tensors) -> Iterator[Change]:
        conversions = private.Conversions(self.model, self.reverse)
        groups: dict[str, list[tuple[str, str]]] = {}
        for name in sorted(tensors, key=conversions.order):
            key, pattern = conversions.target(name)
            if pattern is None:
                yield [name], {conversions.final_name(key): tensors[name]}
            else:
                groups.setdefault(key, []).append((name, pattern))

        def convert(key: str, load: Callable[[LazyTensor], torch.Tensor]) -> dict[str, torch.Tensor]:
            members = [(name, pattern, load(tensors[name])) for name, pattern in groups[key]]
            try:
                return conversions.convert(key, members)
            except (RuntimeError, ValueError) as error:
                raise InputError(f"The tensors that make up {key} do not fit together: {error}") from None

        computed = functools.lru_cache(1)(lambda key: convert(key, LazyTensor.whole))

        def read(key: str, name: str, box: Box) -> torch.Tensor:
            return computed(key)[name][box.slices]

        for key, members in groups.items():
            made = {
                conversions.final_name(name): LazyTensor(
                    tuple(meta.shape), meta.dtype, functools.partial(read, key, name)
                )
                for name, meta in convert(key, _on_meta).items()
            }
            yield [name for name, _ in members], made

    def inverse(self) -> Mapper:
        return TransformersMapper(self.model, not self.reverse)


def pretrained_tensors(
    source: Source,
    model: Any,
    grow: Callable[[Tensors], Tensors],
    added: Collection[str] = (),
    dropped: Collection[str] = (),
) -> dict[str, LazyTensor]:
    """The source may lack what was `added` to a causal model, and hold what was `dropped` from it."""
    tensors = tie(source.name, grow(TransformersMapper(model)(source.tensors())), tied_names(model))
    shapes = saved_shapes(model)
    may_lack, may_add = private.ignored_on_load(model)
    optional = _matching(shapes.keys() - tensors.keys(), may_lack)
    unused = _matching(tensors.keys() - shapes.keys(), [*_STALE, *may_add])
    return check_fit(source.name, tensors, shapes, [*optional, *added], [*unused, *dropped])


@torch.no_grad()
def initial_tensor(model: Any, name: str, seed: int) -> torch.Tensor:
    """The whole tensor as the model's own initialiser sets it, a function of the seed and the name.

    `model` is on the meta device. Only this tensor is given storage, so only it draws random numbers.
    """
    from transformers import PreTrainedModel

    *path, leaf = name.split(".")
    lineage = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
    absent = getattr(lineage[-1], leaf)
    value = torch.full_like(absent, torch.nan if absent.is_floating_point() else 0, device="cpu")
    if isinstance(absent, nn.Parameter):
        value = nn.Parameter(value, requires_grad=False)
    setattr(lineage[-1], leaf, value)
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
            torch.default_generator.manual_seed(int.from_bytes(digest[:8]))
            for depth in range(len(lineage), 0, -1):  # A parent may redraw its children's weights.
                owner = next(m for m in reversed(lineage[:depth]) if isinstance(m, PreTrainedModel))
                private.initialize_module(owner, lineage[depth - 1])
        value = getattr(lineage[-1], leaf).detach()
    finally:
        setattr(lineage[-1], leaf, absent)
    if value.isnan().any():  # An activation, such as Apertus's, sets its constants when it is made.
        with contextlib.suppress(TypeError), torch.device("cpu"):
            value = getattr(type(lineage[-1])(), leaf).detach()
    if value.isnan().any():
        raise InputError(f"{type(model).__name__} has no initialiser for {name}, and no source provides it.")
    return value


def _on_meta(tensor: LazyTensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _matching(names: set[str], regexes: Any) -> list[str]:
    return [name for name in names if any(re.search(regex, name) for regex in regexes)]
