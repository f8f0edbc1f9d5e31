"""Training some tokens' rows of a frozen embedding and output layer. `lora_tokens` is added to those rows."""

import bisect
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshwright.runtime.transfer import upload


def train_rows(table: Any, ids: Sequence[int]) -> None:
    """`table` is an embedding or a linear layer, with a row for each token. tp splits no added row."""
    table.token_ids, table.token_index = sorted(ids), torch.tensor(sorted(ids), device="cpu")
    table.lora_tokens = nn.Parameter(table.weight.new_empty(len(ids), table.weight.shape[1]))
    if isinstance(table, nn.Embedding):
        table.__class__ = _with_trained_rows(type(table))  # type: ignore[arg-type]


def has_trained_rows(table: Any) -> bool:
    return getattr(table, "lora_tokens", None) is not None


def looked_up(table: Any, ids: Tensor) -> Tensor:
    """What is added to the embeddings of these ids."""
    index = table.token_index = upload(table.token_index, ids.device)
    places = torch.searchsorted(index, ids.contiguous()).clamp(max=len(index) - 1)
    return F.embedding(places, table.lora_tokens) * (index[places] == ids)[..., None]


def output_weight(table: Any, first: int = 0) -> Tensor:
    """The table's weight with its trained rows. This rank holds the vocabulary from `first` on."""
    if not has_trained_rows(table):
        return table.weight
    index = table.token_index = upload(table.token_index, table.weight.device)
    mine = slice(*(bisect.bisect_left(table.token_ids, id) for id in (first, first + len(table.weight))))
    return table.weight.index_add(0, index[mine] - first, table.lora_tokens[mine])


def added_logits(table: Any, hidden: Tensor, logits: Tensor) -> Tensor:
    """The output of a linear layer that shares or has the table's trained rows."""
    index = table.token_index = upload(table.token_index, logits.device)
    return logits.index_add(-1, index, F.linear(hidden, table.lora_tokens))


class _TrainedRows(nn.Embedding):
    """It comes after the embedding's own class, which may scale what it looks up, and before torch's."""

    mine = range(0)
    """Under tp: this rank's part of the vocabulary."""

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) + looked_up(self, ids + self.mine.start)


@functools.cache
def _with_trained_rows(base: type) -> Any:
    return _TrainedRows if base is nn.Embedding else type(base.__name__, (base, _TrainedRows), {})
