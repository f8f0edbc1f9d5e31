"""A narrowed model with random weights, a few documents for it, and what plain Transformers makes of them."""

import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshwright.errors import InputError
from meshwright.models.transformers.config import transformers_config
from meshwright.models.transformers.construct import construct
from meshwright.models.transformers.narrow import ROW_LENGTH, Keys, text_ids
from meshwright.models.transformers.towers import class_with_towers
from meshwright.models.transformers.weights import initial_tensor
from meshwright.parallel.loss import IGNORED

_PACKED = ((13,), (7, 15), (ROW_LENGTH,))
"""The lengths of each row's documents."""
_MAX_WEIGHTS = 200_000_000


class Miniature:
    def __init__(self, keys: Keys, text_only: bool) -> None:
        self.keys, self.settings, self._text_only = keys, transformers_config(keys), text_only
        self.vocab_size = self.settings.get_text_config().vocab_size
        model = self.on_meta()
        if sum(weight.numel() for weight in model.parameters()) > _MAX_WEIGHTS:
            raise InputError("some of its sizes were not recognised")
        self.tensors = _random_tensors(model)
        self.plain = fill_with(model, lambda name, _: self.tensors[name])
        self.trains = self._is_repeatable_in_training()
        """Whether it is run in training mode, in which some models compute differently."""
        self.plain.train(self.trains)
        self.logits = functools.cache(self._logits)

    def _is_repeatable_in_training(self) -> bool:
        self.plain.train()
        return torch.equal(*(self.run_alone(self.documents(0)[0]) for _ in range(2)))

    def on_meta(self, attention: str | None = "eager") -> Any:
        return construct(self.settings, self._text_only, attention)

    def copy(self, attention: str | None) -> Any:
        """Another instance, with the same weights."""
        return fill_with(self.on_meta(attention), lambda name, _: self.tensors[name])

    def documents(self, seed: int) -> list[np.ndarray]:
        draw = np.random.default_rng(seed)
        return [draw.choice(text_ids(self.vocab_size), length) for row in _PACKED for length in row]

    def rows(self, seed: int, packed: bool) -> dict[str, np.ndarray]:
        """The documents as a micro-batch."""
        documents = iter(self.documents(seed))
        rows = [[next(documents) for _ in row] for row in _PACKED] if packed else [[d] for d in documents]

        def column(of: Callable[[np.ndarray], np.ndarray], padding: int) -> np.ndarray:
            joined = [np.concatenate([of(document) for document in row]) for row in rows]
            return np.stack(
                [np.pad(row, (0, ROW_LENGTH - len(row)), constant_values=padding) for row in joined]
            )

        return {
            "input_ids": column(np.copy, 0),
            "position_ids": column(lambda ids: np.arange(len(ids)), 0),
            "attention_mask": column(np.ones_like, 0),
            "targets": column(lambda ids: np.append(ids[1:], IGNORED), IGNORED),
        }

    def run_alone(self, ids: np.ndarray) -> Tensor:
        """Plain Transformers' logits for one document. A short one first resets dynamic RoPE."""
        if any("dynamic" in str(getattr(module, "rope_type", "")) for module in self.plain.modules()):
            self.plain(input_ids=torch.from_numpy(ids[None, :1]), use_cache=False)
        return self.plain(input_ids=torch.from_numpy(ids[None]), use_cache=False, return_dict=True).logits[0]

    @torch.no_grad()
    def _logits(self, seed: int) -> Tensor:
        return torch.cat([self.run_alone(ids) for ids in self.documents(seed)])

    @torch.enable_grad()
    def gradients(self, seed: int) -> dict[str, Tensor]:
        """Those of the documents' mean loss."""
        documents = self.documents(seed)
        self.plain.zero_grad()
        for ids in documents:
            loss = F.cross_entropy(self.run_alone(ids)[:-1], torch.from_numpy(ids[1:]), reduction="sum")
            (loss / sum(len(other) - 1 for other in documents)).backward()
        weights = self.plain.named_parameters()
        found = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in weights}
        self.plain.zero_grad()
        return found


def miniature_of(keys: Keys, text_only: bool) -> Miniature:
    return _remembered(json.dumps(keys, default=str), text_only)


@functools.lru_cache(4)
def _remembered(keys: str, text_only: bool) -> Miniature:
    return Miniature(json.loads(keys), text_only)


def save_random(keys: Keys, folder: Path) -> Path:
    """Write a narrowed model with random weights as a source, with any towers."""
    settings = transformers_config(keys)
    model = construct(settings, text_only=False, whole=class_with_towers(settings) is not None)
    tensors = _random_tensors(model)
    fill_with(model, lambda name, _: tensors[name]).save_pretrained(folder)
    return folder


def _random_tensors(model: nn.Module) -> dict[str, Tensor]:
    """No weight is zero or one, as many are at first, since that would hide what the model does with it."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            tensors[name] = noise * (0.7 / math.sqrt(max(weight.shape[-2:])))
        else:
            tensors[name] = noise / 10 + (0 if "bias" in name else 0.5)
    return tensors | {name: initial_tensor(model, name, 0) for name, _ in model.named_buffers()}


def fill_with(model: nn.Module, tensor_for: Callable[[str, Tensor], Tensor]) -> Any:
    """Give a model on the meta device the tensors for its names, without copying them. Ties stay tied."""
    made: dict[Tensor, Tensor] = {
        weight: nn.Parameter(tensor_for(name, weight), weight.requires_grad)
        for name, weight in model.named_parameters()
    }
    made |= {buffer: tensor_for(name, buffer).clone() for name, buffer in model.named_buffers()}
    for module in model.modules():
        own = {"recurse": False, "remove_duplicate": False}
        for name, tensor in [*module.named_parameters(**own), *module.named_buffers(**own)]:  # type: ignore[arg-type]
            setattr(module, name, made[tensor])
    return model.eval()
