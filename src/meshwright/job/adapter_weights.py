"""The tensors of a PEFT adapter's file as the weights of a model that continues it."""

import logging
import re

import torch
from torch import Tensor, nn

from meshwright.errors import InputError
from meshwright.models.language.provider import LanguageModelProvider
from meshwright.models.lora.names import TOKENS, is_adapter
from meshwright.models.lora.peft import PREFIX, ROWS, converted, peft_tensors
from meshwright.runtime.fit import check_fit
from meshwright.weights.adapter import Adapter
from meshwright.weights.files import open_tensors
from meshwright.weights.lazy import LazyTensor, concatenate
from meshwright.weights.load import are_equal, tie, tied_names
from meshwright.weights.mappers import Tensors

logger = logging.getLogger(__name__)
_WRAPPERS = re.compile(r"\.(token_adapter|base_layer)(?=\.)")
_COPIES = re.compile(r"\.(modules_to_save|original_module)\.")
Rows = dict[int, Tensor]
"""Rows of a table by their token's id."""


def adapter_tensors(
    adapter: Adapter, model: nn.Module, provider: LanguageModelProvider
) -> dict[str, LazyTensor]:
    """The adapter's tensors under the names of the adapted `model`, checked against it."""
    what, stored = f"lora.init_from={adapter.source.name!r}", dict(open_tensors([adapter.weights]))
    base, aliases = provider.pretrained_tensors(), {**tied_names(model), **provider.omitted_ties}
    known = peft_tensors(model, provider.name_in_source, provider.omitted_ties)
    known = {key: tensor for key, tensor in known.items() if not key.endswith(ROWS)}
    weights = dict(model.named_parameters(remove_duplicate=False))
    plain = {PREFIX + provider.name_in_source(n): n for n in (*weights, *aliases) if not is_adapter(n)}
    own = {key: aliases.get(name, name) for key, name in plain.items()}
    rows = _take_rows(what, adapter, stored, own)
    # PEFT also saves some weights of the base, under their wrappers' names, and some of them twice.
    stored = {
        k if k in known else _WRAPPERS.sub("", k): t for k, t in stored.items() if not _COPIES.search(k)
    }
    for key in (key for key in stored if own.get(key) in provider.vocabulary_weights):
        stored[key] = _with_every_row(what, stored[key], base[own[key]])
    shapes = {key: tuple(weights[name].shape) for key, name in own.items()}
    check_fit(what, stored, shapes | {key: tensor.shape for key, tensor in known.items()}, plain)

    tensors = {name: stored[key] for key, name in plain.items() if key in stored}
    for alias, name in () if adapter.source.config.get("ensure_weight_tying") else aliases.items():
        if weights[name].requires_grad and (alias in tensors) != (name in tensors):
            tensors = {alias: base[name], name: base[name]} | tensors  # PEFT trained only one use of it.
    tensors = tie(what, tensors, aliases)
    for name in dict.fromkeys([*tensors, *rows]):
        path = name.removesuffix(".weight")
        if path + TOKENS in weights:
            ids = vars(model.get_submodule(path))["token_ids"]
            found = _changed_rows(what, name, tensors.pop(name, None), base, ids) | rows.get(name, {})
            tensors[path + TOKENS] = _added_to(base[name], ids, found)
        elif name in rows:
            raise InputError(f"{what} trains single rows of {name}; leave that out of lora.also_train.")
        elif not weights[name].requires_grad:
            _changed_rows(what, name, tensors.pop(name), base, [])
    for key, (name, _, _, load) in known.items():
        tensors[name] = converted(stored[key], tuple(weights[name].shape), load)
    return tensors


def _take_rows(
    what: str, adapter: Adapter, stored: dict[str, LazyTensor], names: dict[str, str]
) -> dict[str, Rows]:
    """Move the trained tokens' rows out of `stored`. They are in the order of the config's ids."""
    indices, found = adapter.source.config.get("trainable_token_indices") or [], {}
    for key, name in names.items():
        module = key.removesuffix(".weight")
        if (saved := stored.pop(module + ROWS, None)) is None or name in found:  # A tie repeats them.
            continue
        named = indices if isinstance(indices, dict) else {"": indices}
        ids = next((ids for ending, ids in named.items() if module.endswith(ending)), [])
        if len(ids) != saved.shape[0]:
            raise InputError(f"{what} has {saved.shape[0]} rows of {name} for {len(ids)} trainable tokens.")
        found[name] = dict(zip(ids, saved.whole(), strict=True))
    return found


def _with_every_row(what: str, saved: LazyTensor, base: LazyTensor) -> LazyTensor:
    """A table of a model that was resized, with the model's own rows for the ids that it lacks."""
    theirs, ours = saved.shape[0], base.shape[0]
    if theirs > ours:
        raise InputError(f"{what} has {theirs} token ids; set model.config.vocab_size={theirs}.")
    if theirs == ours:
        return saved
    logger.warning(
        "%s has %d token ids. The model keeps all %d, which can raise the loss.", what, theirs, ours
    )
    return concatenate([saved, base.narrow(0, theirs, ours - theirs).to(saved.dtype)], 0)


def _changed_rows(what: str, name: str, saved: LazyTensor | None, base: Tensors, ids: list[int]) -> Rows:
    """A frozen weight in the file must be the base's, but for the rows of tokens that are trained here."""
    if saved is None or are_equal(saved, ours := base[name].to(saved.dtype)):
        return {}
    table = saved.whole()
    differing = (table != ours.whole()).reshape(saved.shape[0], -1).any(1).nonzero()[:, 0].tolist()
    if not set(differing) <= set(ids):
        raise InputError(f"{what} holds other values for the frozen {name} than model.source does.")
    return {id: table[id] for id in differing}


def _added_to(table: LazyTensor, ids: list[int], rows: Rows) -> LazyTensor:
    """PEFT stores the rows themselves, and the model what is added to the `table`'s."""
    first, zero = table.narrow(0, ids[0], ids[-1] + 1 - ids[0]).whole(), torch.zeros(table.shape[1:])
    added = [rows[id].float() - first[id - ids[0]].float() if id in rows else zero for id in ids]
    return LazyTensor.of(torch.stack(added))
