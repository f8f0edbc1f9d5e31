"""Causal attention over a flat stream of documents, with a kernel for each kind of device.

Queries are `[tokens, heads, dim]`; keys and values may have fewer heads and more tokens.
No kernel here computes across two documents.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.runtime import private

OPERATORS = ("attention", "blockwise_attention", "_varlen_attn")
"""The names under which the dispatcher sees these kernels."""
_STRIP = 96  # The fewest queries that are worth a call of their own.


class Spans(NamedTuple):
    """Queries `q[i]:q[i + 1]` are the last tokens of keys `k[i]:k[i + 1]`, and attend causally to those."""

    q: Tensor
    k: Tensor
    longest: int
    """An upper bound on the keys of a span."""


def flash_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans, window: int | None) -> Tensor:
    """The kernel for CUDA, in half precision."""
    from torch.nn.attention.varlen import varlen_attn

    if not flash_takes(q):
        return portable_attention(q, k, v, spans, window)
    reach = flash_reach(window)
    if q.shape[1] != k.shape[1] and "enable_gqa" not in varlen_attn.__kwdefaults__:  # type: ignore[operator]
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    grouped: dict[str, Any] = {"enable_gqa": True} if q.shape[1] != k.shape[1] else {}
    out = varlen_attn(q, k, v, spans.q, spans.k, spans.longest, spans.longest, window_size=reach, **grouped)
    assert isinstance(out, Tensor)
    return out


def flash_takes(q: Tensor) -> bool:
    """Whether flash attention has a kernel for heads of this size."""
    return q.shape[-1] % 8 == 0 and q.shape[-1] <= 256


def flash_reach(window: int | None) -> tuple[int, int]:
    """How many keys before and after itself a query sees. -1 stands for all."""
    return -1 if window is None else window - 1, 0


@torch.compiler.disable
def portable_attention(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, window: int | None, dropout: float = 0
) -> Tensor:
    """The kernel for any device and dtype. It reads the spans on the host."""
    outputs = []
    for rows, keys, count in _runs(spans.q, spans.k):
        query, key, value = _batch(q[rows], count), _batch(k[keys], count), _batch(v[keys], count)
        mask = _mask(query, key, window)
        out = F.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=mask is None, enable_gqa=True
        )
        outputs.append(_flat(out))
    return torch.cat(outputs)


def cpu_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans, window: int | None) -> Tensor:
    """The kernel for the CPU. `torch.compile` sees one operator, however many documents there are."""
    return cpu_forward(q, k, v, spans.q, spans.k, window)[0]


def _runs(q_bounds: Tensor, k_bounds: Tensor) -> Iterator[tuple[slice, slice, int]]:
    """Neighbouring spans of one size, which a kernel takes as a batch."""
    row = key = 0
    for (rows, keys), run in itertools.groupby(
        zip(q_bounds.diff().tolist(), k_bounds.diff().tolist(), strict=True)
    ):
        count = len(list(run))
        yield slice(row, row + rows * count), slice(key, key + keys * count), count
        row, key = row + rows * count, key + keys * count


def _strips(rows: int, keys: int) -> list[tuple[slice, slice]]:
    """Runs of queries, each with the keys that it can see.

    The CPU kernel skips future keys only in blocks of 512, so a short span would cost its whole square.
    """
    count = max(rows // _STRIP, 1) if keys <= 1024 else 1
    bounds = [rows * index // count for index in range(count + 1)]
    return [(slice(start, stop), slice(keys - rows + stop)) for start, stop in itertools.pairwise(bounds)]


def _batch(tokens: Tensor, count: int) -> Tensor:
    """[count × length, heads, ...] as [count, heads, length, ...]."""
    return tokens.unflatten(0, (count, -1)).transpose(1, 2)


def _flat(batch: Tensor) -> Tensor:
    return batch.transpose(1, 2).flatten(0, 1)


def _mask(query: Tensor, key: Tensor, window: int | None) -> Tensor | None:
    """An additive mask, since the CPU kernel refuses booleans. None if plain causal attention is right."""
    rows, keys = query.shape[2], key.shape[2]
    if rows == keys and (window is None or keys <= window):
        return None
    mask = query.new_full((rows, keys), -torch.inf).triu_(keys - rows + 1)
    if window is not None:
        mask += query.new_full((rows, keys), -torch.inf).tril_(keys - rows - window)
    return mask


def _cut(batches: list[Tensor], tokens: slice) -> list[Tensor]:
    return [batch[:, :, tokens] for batch in batches]


def _dense_rows(*tensors: Tensor) -> list[Tensor]:
    # The CPU kernel silently reads garbage if the last dimension is strided.
    return [t if t.stride(-1) == 1 else t.contiguous() for t in tensors]


@torch.library.custom_op("meshwright::attention", mutates_args=())
def cpu_forward(
    q: Tensor, k: Tensor, v: Tensor, q_bounds: Tensor, k_bounds: Tensor, window: int | None
) -> tuple[Tensor, Tensor]:
    q, k, v = _dense_rows(q, k, v)
    out, logsumexp = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    for rows, keys, count in _runs(q_bounds, k_bounds):
        by_query, by_key = (
            [_batch(t[rows], count) for t in (q, out, logsumexp)],
            [_batch(t[keys], count) for t in (k, v)],
        )
        for strip, seen in _strips(by_query[0].shape[2], by_key[0].shape[2]):
            (query, result, sums), (key, value) = _cut(by_query, strip), _cut(by_key, seen)
            mask = _mask(query, key, window)
            result[:], sums[:] = private.cpu_flash_forward(
                query, key, value, 0.0, mask is None, attn_mask=mask
            )
    return out, logsumexp


@torch.library.custom_op("meshwright::attention_backward", mutates_args=())
def cpu_backward(
    grad: Tensor, saved: list[Tensor], q_bounds: Tensor, k_bounds: Tensor, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    grad, q, k, v, out, logsumexp = _dense_rows(grad, *saved)
    grad_q, grad_k, grad_v = q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    for rows, keys, count in _runs(q_bounds, k_bounds):
        by_query = [_batch(t[rows], count) for t in (q, grad, out, logsumexp, grad_q)]
        by_key = [_batch(t[keys], count) for t in (k, v, grad_k, grad_v)]
        for strip, seen in _strips(by_query[0].shape[2], by_key[0].shape[2]):
            query, upstream, result, sums, for_query = _cut(by_query, strip)
            key, value, for_key, for_value = _cut(by_key, seen)
            mask = _mask(query, key, window)
            for_query[:], to_key, to_value = private.cpu_flash_backward(
                upstream, query, key, value, result, sums, 0.0, mask is None, attn_mask=mask
            )
            for_key += to_key
            for_value += to_value
    return grad_q, grad_k, grad_v


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, q_bounds, k_bounds, ctx.window = inputs
    ctx.save_for_backward(q, k, v, *output, q_bounds, k_bounds)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *saved, q_bounds, k_bounds = ctx.saved_tensors
    return *cpu_backward(grad, saved, q_bounds, k_bounds, ctx.window), None, None, None


cpu_forward.register_autograd(_backward, setup_context=_save)
cpu_forward.register_fake(lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)))
cpu_backward.register_fake(lambda grad, saved, *_: tuple(t.new_empty(t.shape) for t in saved[:3]))
