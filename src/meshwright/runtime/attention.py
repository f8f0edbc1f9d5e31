"""Causal attention over a flat stream of documents, once for each kind of device.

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


class Spans(NamedTuple):
    """Queries `q[i]:q[i + 1]` are the last tokens of keys `k[i]:k[i + 1]`, and attend causally to those."""

    q: Tensor
    k: Tensor
    longest: int
    """No span has more keys."""


def flash_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans, window: int | None) -> Tensor:
    """CUDA, in half precision."""
    from torch.nn.attention.varlen import varlen_attn

    if q.shape[-1] % 8 or q.shape[-1] > 256:  # Head sizes that the kernel lacks.
        return portable_attention(q, k, v, spans, window)
    reach = (-1 if window is None else window - 1, 0)
    if q.shape[1] != k.shape[1] and "enable_gqa" not in varlen_attn.__kwdefaults__:  # type: ignore[operator]
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    grouped: dict[str, Any] = {"enable_gqa": True} if q.shape[1] != k.shape[1] else {}
    out = varlen_attn(q, k, v, spans.q, spans.k, spans.longest, spans.longest, window_size=reach, **grouped)
    assert isinstance(out, Tensor)
    return out


@torch.compiler.disable
def portable_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans, window: int | None) -> Tensor:
    """Any device and dtype. Reads the spans on the host."""
    outputs = []
    for rows, keys, count in _runs(spans.q, spans.k):
        query, key, value = _batch(q[rows], count), _batch(k[keys], count), _batch(v[keys], count)
        mask = _mask(query, key, window)
        out = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)
        outputs.append(_flat(out))
    return torch.cat(outputs)


def cpu_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans, window: int | None) -> Tensor:
    """One operator to `torch.compile`, however many documents there are."""
    return _cpu_forward(q, k, v, spans.q, spans.k, window)[0]


def _runs(q_bounds: Tensor, k_bounds: Tensor) -> Iterator[tuple[slice, slice, int]]:
    """Neighbouring spans of one size, which a kernel takes as a batch."""
    row = key = 0
    for (rows, keys), run in itertools.groupby(
        zip(q_bounds.diff().tolist(), k_bounds.diff().tolist(), strict=True)
    ):
        count = len(list(run))
        yield slice(row, row + rows * count), slice(key, key + keys * count), count
        row, key = row + rows * count, key + keys * count


def _batch(tokens: Tensor, count: int) -> Tensor:
    """[count × length, heads, ...] as [count, heads, length, ...]."""
    return tokens.unflatten(0, (count, -1)).transpose(1, 2)


def _flat(batch: Tensor) -> Tensor:
    return batch.transpose(1, 2).flatten(0, 1)


def _mask(query: Tensor, key: Tensor, window: int | None) -> Tensor | None:
    """None where plain causal attention is right. Additive, since the CPU kernel refuses booleans."""
    rows, keys = query.shape[2], key.shape[2]
    if rows == keys and (window is None or keys <= window):
        return None
    mask = query.new_full((rows, keys), -torch.inf).triu_(keys - rows + 1)
    if window is not None:
        mask += query.new_full((rows, keys), -torch.inf).tril_(keys - rows - window)
    return mask


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)


def _dense_rows(*tensors: Tensor) -> list[Tensor]:
    # The CPU kernel silently reads garbage if the last dimension is strided.
    return [t if t.stride(-1) == 1 else t.contiguous() for t in tensors]


@torch.library.custom_op("meshwright::attention", mutates_args=())
def _cpu_forward(
    q: Tensor, k: Tensor, v: Tensor, q_bounds: Tensor, k_bounds: Tensor, window: int | None
) -> tuple[Tensor, Tensor]:
    q, k, v = _dense_rows(q, k, v)
    outputs, sums = [], []
    for rows, keys, count in _runs(q_bounds, k_bounds):
        query, key, value = _batch(q[rows], count), _batch(k[keys], count), _batch(v[keys], count)
        mask = _mask(query, key, window)
        out, logsumexp = private.cpu_flash_forward(query, key, value, 0.0, mask is None, attn_mask=mask)
        outputs.append(_flat(out))
        sums.append(_flat(logsumexp))
    return _joined(outputs), _joined(sums)


@torch.library.custom_op("meshwright::attention_backward", mutates_args=())
def _cpu_backward(
    grad: Tensor, saved: list[Tensor], q_bounds: Tensor, k_bounds: Tensor, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    grad, q, k, v, out, logsumexp = _dense_rows(grad, *saved)
    parts = []
    for rows, keys, count in _runs(q_bounds, k_bounds):
        key, value = _batch(k[keys], count), _batch(v[keys], count)
        upstream, query, result, sums = (_batch(t[rows], count) for t in (grad, q, out, logsumexp))
        mask = _mask(query, key, window)
        grads = private.cpu_flash_backward(
            upstream, query, key, value, result, sums, 0.0, mask is None, attn_mask=mask
        )
        parts.append([_flat(g) for g in grads])
    grad_q, grad_k, grad_v = (_joined(list(column)) for column in zip(*parts, strict=True))
    return grad_q, grad_k, grad_v


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, q_bounds, k_bounds, ctx.window = inputs
    ctx.save_for_backward(q, k, v, *output, q_bounds, k_bounds)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *saved, q_bounds, k_bounds = ctx.saved_tensors
    return *_cpu_backward(grad, saved, q_bounds, k_bounds, ctx.window), None, None, None


_cpu_forward.register_autograd(_backward, setup_context=_save)
_cpu_forward.register_fake(
    lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32))
)
_cpu_backward.register_fake(lambda grad, saved, *_: tuple(t.new_empty(t.shape) for t in saved[:3]))
