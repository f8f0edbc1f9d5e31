"""Watching the routers of a Transformers model, for the auxiliary loss, the bias and the metrics."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from meshwright.models.language.balancing import Balancer, Balancing, Routing
from meshwright.models.transformers.call import Call, Calls
from meshwright.models.transformers.recipe import Router
from meshwright.runtime.mesh import Axis
from meshwright.runtime.private import tensors_in

AUX_LOSS_COEF = "router_aux_loss_coef"
_COEFFICIENTS = (AUX_LOSS_COEF, "aux_loss_coef", "moe_loss_weight")
_USUAL_COEFFICIENT, _LARGEST_USUAL = 1e-3, 0.05


def aux_loss_coef(keys: dict[str, Any], changes: dict[str, Any]) -> float:
    """The config's coefficient, unless it is a large one that nobody asked for, such as gpt-oss's 0.9."""
    found = _coefficient(keys)
    is_asked_for = keys.get("output_router_logits") or _coefficient(changes) is not None
    return found if found is not None and (is_asked_for or found <= _LARGEST_USUAL) else _USUAL_COEFFICIENT


def _coefficient(keys: dict[str, Any]) -> float | None:
    nested = (_coefficient(value) for value in keys.values() if isinstance(value, dict))
    return next((value for value in (*map(keys.get, _COEFFICIENTS), *nested) if value is not None), None)


class Routers:
    """The `routers` of one stage, by their index in the whole model."""

    def __init__(
        self, model: nn.Module, routers: Mapping[int, Router], balancing: Balancing, calls: Calls, axis: Axis
    ) -> None:
        self._routers, self._calls, self._balancing = routers, calls, balancing
        for index, router in routers.items():
            model.get_submodule(router.module).register_forward_hook(partial(self._note_scores, index))
            if router.experts is not None:
                note = partial(self._note_choices, index)
                model.get_submodule(router.experts).register_forward_pre_hook(note, with_kwargs=True)
        biases = {index: _Bias(model, router.bias) for index, router in routers.items()}
        self.balancer = Balancer(balancing, biases, axis)

    def _note_scores(self, index: int, _: nn.Module, inputs: Any, output: Any) -> None:
        if (call := self._calls.current) is not None and not call.is_over:
            call.scores[index] = tensors_in(output)[self._routers[index].output]

    def _note_choices(self, index: int, _: nn.Module, args: Any, kwargs: Any) -> None:
        if (call := self._calls.current) is not None and not call.is_over:
            call.choices[index] = choices_in(args, kwargs)

    def observe(self, call: Call, aux: Tensor | None, training: bool) -> Tensor | None:
        """Count a micro-batch's load, and add this rank's part of each row's auxiliary loss to `aux`."""
        if not self._routers:
            return aux
        stream, tp, count = call.stream, call.mesh.tp, self._balancing.experts
        rows = call.by_input(stream.real // stream.shape[1], -1).reshape(-1)
        is_own = np.arange(len(rows)) % tp.size == tp.rank  # All tp ranks ran the routers on all tokens.
        in_row = stream.upload(((rows == np.arange(stream.shape[0])[:, None]) & is_own).astype(np.float32))
        routings = []
        for index, router in self._routers.items():
            scores = call.scores.pop(index).reshape(len(rows), -1)[:, :count].float()
            if router.experts is None:
                choices = scores.topk(self._balancing.top_k).indices
            else:
                choices = call.choices.pop(index).reshape(len(rows), -1).long()
            chosen = scores.new_zeros(len(rows), count + 1).scatter_(1, choices.clamp(max=count), 1)[
                :, :count
            ]
            shares = scores.softmax(1) if router.gives_logits else scores / scores.sum(1, keepdim=True)
            routings.append(Routing(in_row @ chosen, in_row @ shares))
        return self.balancer.observe(routings, stream.indices.row_lengths, aux, training)


def choices_in(args: Any, kwargs: Any) -> Tensor:
    """The `top_k_index` of a call through the experts interface."""
    return args[1] if len(args) > 1 else kwargs["top_k_index"]


class _Bias:
    """A family's own bias, as `Balancer` knows it. It is looked up on use, since it gets its storage late."""

    def __init__(self, model: nn.Module, name: str | None) -> None:
        self._model, self._name = model, name or ""

    @property
    def balancing_bias(self) -> Tensor:
        return self._model.get_buffer(self._name).view(-1)


def keep_as_buffer(model: nn.Module, name: str) -> None:
    """Some families hold their bias as a frozen parameter, which FSDP would shard and round."""
    path, _, leaf = name.rpartition(".")
    owner = model.get_submodule(path)
    tensor = getattr(owner, leaf).detach().to(torch.float32)
    delattr(owner, leaf)
    owner.register_buffer(leaf, tensor)
