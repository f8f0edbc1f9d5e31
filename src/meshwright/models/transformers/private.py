"""Every use of Transformers' private API, so that a new release is checked in one place."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn


def initialize_module(owner: Any, module: nn.Module) -> None:
    """Run the initialiser of the model that owns the module."""
    owner._init_weights(module)


def ignored_on_load(model: Any) -> tuple[Iterable[str], Iterable[str]]:
    """Regexes of the tensors that a model's files may lack, and of those that they may add."""
    return model._keys_to_ignore_on_load_missing or (), model._keys_to_ignore_on_load_unexpected or ()


class Conversions:
    """The renamings and conversions between a model's files and its tensors."""

    def __init__(self, model: Any, reverse: bool) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        steps = get_model_conversion_mapping(model, add_legacy=not reverse)
        if reverse:
            steps = [s.reverse_transform() for s in steps[::-1] if not isinstance(s, loading.PrefixChange)]
        self._renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
        self._converters = [step for step in steps if not isinstance(step, loading.WeightRenaming)]
        self._model, self._state = model, None if reverse else model.state_dict()
        self._rename, self.order = loading.rename_source_key, loading.dot_natural_key

    def target(self, name: str) -> tuple[str, str | None]:
        """The tensor that this one goes into, and the pattern of its conversion if it needs one."""
        if self._state is None:
            return self._rename(name, [], self._converters)
        prefix = self._model.base_model_prefix
        key, pattern = self._rename(name, self._renamings, self._converters, prefix, self._state)
        return (name, None) if key not in self._state and name in self._state else (key, pattern)

    def final_name(self, name: str) -> str:
        """In reverse, rename a converted tensor: renaming comes first on loading, so last on export."""
        return self._rename(name, self._renamings, [])[0] if self._state is None else name

    def convert(self, key: str, members: list[tuple[str, str, Tensor]]) -> dict[str, Tensor]:
        """Each member is a name, its pattern and its tensor."""
        converter = copy.deepcopy(next(c for c in self._converters if members[0][1] in c.source_patterns))
        for member in members:
            converter.add_tensor(key, *member)
        made = converter.convert(key, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def is_experts(module: nn.Module) -> bool:
    """Whether the module goes through the experts interface, which gives it these attributes."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def choose_experts_function(experts: Any, name: str) -> None:
    """Some releases accept only their own functions through the public setter."""
    experts.config._experts_implementation_internal = name


def activate(experts: Any, projected: Tensor) -> Tensor:
    return experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)


def has_output_norm(experts: Any) -> bool:
    return getattr(experts, "has_post_expert_norm", False)


def normalize_output(experts: Any, out: Tensor, expert_of_row: Tensor | None) -> Tensor:
    return experts._apply_post_expert_norm(out, expert_of_row)


def choose_attention_function(model: nn.Module, name: str) -> None:
    """The public setter passes over a model whose class is not Transformers' own."""
    for module in model.modules():
        if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
            config._attn_implementation = name  # type: ignore[union-attr]
