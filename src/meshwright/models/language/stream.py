"""A micro-batch as one flat stream of this rank's real tokens. Padding gets no compute.

The indices are worked out on the host, so that the device never has to report a size. For the built-in
data that happens in the prefetch thread.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshwright.errors import InputError
from meshwright.parallel.context import TokenShare, ranges, share_size, share_tokens
from meshwright.parallel.loss import IGNORED
from meshwright.runtime.mesh import Mesh
from meshwright.runtime.private import map_tensors
from meshwright.runtime.transfer import pinned, upload

IdArray = Tensor | np.ndarray
"""[rows, seq_len], or [rows, answers, seq_len]. A tensor on an accelerator has to be read back."""


class Indices(NamedTuple):
    """What the device needs of a stream. The first three have an entry for each of this rank's places.

    A place holds a real token, or the padding that rounds the stream up.
    """

    ids: Tensor
    positions: Tensor
    rows: Tensor
    row_lengths: Tensor
    q_bounds: Tensor
    k_bounds: Tensor
    keys: Tensor | None
    real: Tensor
    """Where the real tokens are in the flattened rows."""
    places: Tensor
    """Where the real tokens are among the places of all cp ranks."""
    supervised: Tensor
    """This rank's places that have a target."""
    targets: Tensor


Inputs = list[Any]
"""`input_ids`, `position_ids`, `attention_mask` and `targets`, as arrays. The last three may be None."""


def on_host(*inputs: IdArray | None) -> Inputs:
    return [values.cpu().numpy() if isinstance(values, Tensor) else values for values in inputs]


def as_rows(inputs: Inputs) -> Inputs:
    """The inputs as [rows, seq_len], with a row for each answer."""
    shape = inputs[0].shape
    if len(shape) not in (2, 3):
        raise InputError(f"input_ids must be [rows, seq_len] or [rows, answers, seq_len], not {list(shape)}.")
    if len(shape) == 2:
        return inputs
    return [None if a is None else np.broadcast_to(a, shape).reshape(-1, shape[-1]).copy() for a in inputs]


class Stream:
    """The indices of one micro-batch. A document starts at each position 0 and at a row's first token."""

    def __init__(
        self,
        inputs: Inputs,
        vocab_size: int,
        mesh: Mesh,
        device: torch.device,
        divide: Callable[..., TokenShare] = share_tokens,
        shares_prompts: bool = False,
    ) -> None:
        """It does not touch the device, so that the prefetch thread can call it.

        With `shares_prompts`, what the answers of a row begin with is in the stream once.
        """
        self._inputs = [np.copy(array) for array in inputs]  # A task may change the batch in place.
        self._device, self._options = device, (vocab_size, shares_prompts)
        self.given_shape: tuple[int, ...] = inputs[0].shape
        """Outputs come back in this shape. Within the model, each answer is a row."""
        ids, position_ids, mask, targets = as_rows(inputs)
        self.shape = rows, length = ids.shape
        is_real = np.ones(self.shape, dtype=bool) if mask is None else mask != 0
        counted = is_real.cumsum(1) - 1
        positions = counted if position_ids is None else np.broadcast_to(position_ids, self.shape)
        self.counts_along_rows = np.array_equal(positions[is_real], counted[is_real])
        """Whether each row is one document, whose positions count from 0."""
        answers = self.given_shape[1] if len(self.given_shape) == 3 else 1
        may_share = shares_prompts and answers > 1 and self.counts_along_rows
        shared = _shared_lengths(ids, is_real, targets, answers) if may_share else np.zeros(rows, np.int64)
        is_shared = np.arange(length) < shared[:, None]
        is_computed = is_real & ~is_shared
        self.real = real = np.flatnonzero(is_computed)
        starts = np.flatnonzero(((positions == 0) | (counted == shared[:, None]))[is_computed])
        multiple = 16 * mesh.tp.size  # Sequence parallel needs equal shares, and float8 multiples of 16.
        self.lengths = np.diff(starts, append=len(real))
        """Each document's length."""
        if shared.any():
            # Where the first answer of each row begins in the stream.
            firsts = real.searchsorted(np.arange(rows) // answers * answers * length)
            prefixes = np.stack([firsts, shared], axis=1)[is_real.any(1)]
            self.share = share = divide(self.lengths, mesh.cp, multiple, prefixes)
            shown = np.append(real, np.flatnonzero(is_shared))
            places = np.append(share.places, share.places[ranges(firsts, shared)])
        else:
            self.share = share = divide(self.lengths, mesh.cp, multiple)
            shown, places = real, share.places
        self.size = share.size
        self.capacity = share_size(rows * length, mesh.cp.size, multiple)
        """The largest `size` that rows of this shape can have."""
        self.longest = max(length, multiple + 1)
        """An upper bound on a span's length, since each is within a row or is the padding."""

        def mine(values: np.ndarray, padding: int) -> np.ndarray:
            entries = np.full(share.size, padding, dtype=np.int64)
            entries[: len(share.tokens)] = values.reshape(-1)[real[share.tokens]]
            return entries

        targets = np.zeros(0, dtype=np.int64) if targets is None else mine(targets, IGNORED)
        supervised = np.flatnonzero(targets != IGNORED)
        indices = {
            "ids": _checked(mine(ids, 0), "input_ids", vocab_size),
            "positions": mine(positions, 0),
            "rows": mine(np.arange(rows).repeat(length), rows),
            "row_lengths": is_real.sum(1),
            "q_bounds": share.q_bounds,
            "k_bounds": share.k_bounds,
            "keys": share.keys,
            "real": shown,
            "places": places,
            "supervised": supervised,
            "targets": _checked(targets[supervised], "targets", vocab_size),
        }
        self._pinned: dict[str, Any] = {
            name: None if array is None else pinned(torch.from_numpy(array), device)
            for name, array in indices.items()
        }

    def is_of(self, inputs: Inputs, vocab_size: int, shares_prompts: bool) -> bool:
        is_alike = self._options == (vocab_size, shares_prompts)
        return is_alike and all(np.array_equal(a, b) for a, b in zip(self._inputs, inputs, strict=True))

    @cached_property
    def indices(self) -> Indices:
        """The indices, on the device."""
        return map_tensors(lambda tensor: upload(tensor, self._device), Indices(**self._pinned))

    def upload(self, values: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(values), self._device)

    def from_rows(self, values: Tensor) -> Tensor:
        """Values [rows, seq_len, ...] as those of the real tokens, in the order of a stream without cp."""
        return values.flatten(0, 1).index_select(0, self.indices.real)

    def last_of_rows(self, all_places: Tensor) -> Tensor:
        """Of values for all cp ranks' places, that of each row's last token. An empty row gets any."""
        ends = self.real.searchsorted(np.arange(1, self.shape[0] + 1) * self.shape[1])
        return all_places.index_select(0, self.upload(np.append(0, self.share.places)[ends]))

    def to_rows(self, all_places: Tensor) -> Tensor:
        """Values for all cp ranks' places, back as [rows, seq_len, ...] with zeros at the padding."""
        rows = all_places.new_zeros(*self.given_shape, *all_places.shape[1:])
        values = all_places.index_select(0, self.indices.places)
        rows.view(-1, *values.shape[1:]).index_copy_(0, self.indices.real, values)
        return rows  # FSDP warns of an output that is a view.


def _shared_lengths(ids: np.ndarray, is_real: np.ndarray, targets: Any, answers: int) -> np.ndarray:
    """How many tokens each answer begins with that its row's first has too. None of them has a target."""
    first = np.arange(len(ids)) // answers * answers
    is_plain = is_real if targets is None else is_real & (targets == IGNORED)
    shared = (is_plain & is_plain[first] & (ids == ids[first])).cumprod(1).sum(1)
    shared[::answers] = 0
    return np.minimum(shared, np.maximum(is_real.sum(1) - 1, 0))


def _checked(ids: np.ndarray, name: str, vocab_size: int) -> np.ndarray:
    # A rank that holds part of the vocabulary would take a stray id for another rank's.
    for stray in ids[(ids < 0) | (ids >= vocab_size)][:1]:
        raise InputError(f"{name} holds {stray}, outside the model's {vocab_size} token ids.")
    return ids
