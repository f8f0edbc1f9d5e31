"""Attention with a soft cap on its scores, which torch's fused kernels lack.

A strip of queries is scored at a time, and backward scores it again, so memory is linear in the sequence.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

_STRIP = 256


def _strips(q_bounds: Tensor, k_bounds: Tensor, window: int | None) -> Iterator[tuple[slice, slice]]:
    """Runs of queries, each with the keys that it can see. Its last query is its last key."""
    spans = zip(itertools.pairwise(q_bounds.tolist()), itertools.pairwise(k_bounds.tolist()), strict=True)
    for (first_row, end_row), (first_key, end_key) in spans:
        for start in range(first_row, end_row, _STRIP):
            stop, ahead = min(start + _STRIP, end_row), end_key - end_row
            oldest = first_key if window is None else max(first_key, start + ahead - window + 1)
            yield slice(start, stop), slice(oldest, stop + ahead)


def _by_key_head(rows: Tensor, key_heads: int) -> Tensor:
    """[tokens, heads, dim] as [key heads, heads of a group × tokens, dim]."""
    return rows.transpose(0, 1).reshape(key_heads, -1, rows.shape[-1])


def _by_token(grouped: Tensor, tokens: int) -> Tensor:
    return grouped.reshape(-1, tokens, grouped.shape[-1]).transpose(0, 1)


def _scores(q: Tensor, k: Tensor, window: int | None, cap: float | None) -> tuple[Tensor, Tensor | float]:
    """A strip's masked scores in float32, and their derivative by the products of queries and keys."""
    scale, rows, keys = q.shape[-1] ** -0.5, len(q), len(k)
    scores = (_by_key_head(q, k.shape[1]) @ k.permute(1, 2, 0)).float().mul_(scale)
    slope: Tensor | float = scale
    if cap is not None:
        slope = (1 - scores.div_(cap).tanh_().square()).mul_(scale)
        scores.mul_(cap)
    age = torch.arange(keys - rows, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)
    scores.unflatten(1, (-1, rows)).masked_fill_((age < 0) | (age >= (window or keys)), -torch.inf)
    return scores, slope


@torch.library.custom_op("meshwright::blockwise_attention", mutates_args=())
def forward(
    q: Tensor, k: Tensor, v: Tensor, q_bounds: Tensor, k_bounds: Tensor, window: int | None, cap: float | None
) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp of its scores. The bounds are read on the host."""
    out, log_sums = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    for rows, keys in _strips(q_bounds, k_bounds, window):
        scores, _ = _scores(q[rows], k[keys], window, cap)
        sums, count = scores.logsumexp(-1, keepdim=True), rows.stop - rows.start
        out[rows] = _by_token(scores.sub_(sums).exp_().to(v.dtype) @ v[keys].transpose(0, 1), count)
        log_sums[rows] = _by_token(sums, count)[..., 0]
    return out, log_sums


@torch.library.custom_op("meshwright::blockwise_attention_backward", mutates_args=())
def backward(
    grad: Tensor,
    saved: list[Tensor],
    q_bounds: Tensor,
    k_bounds: Tensor,
    window: int | None,
    cap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, out, log_sums = saved
    grad_q, grad_k, grad_v = (
        q.new_empty(q.shape),
        *(t.new_zeros(t.shape, dtype=torch.float32) for t in (k, v)),
    )
    means = (grad.float() * out).sum(-1, keepdim=True)
    for rows, keys in _strips(q_bounds, k_bounds, window):
        query, upstream, sums, mean = (
            _by_key_head(t[rows], k.shape[1]) for t in (q, grad, log_sums[..., None], means)
        )
        scores, slope = _scores(q[rows], k[keys], window, cap)
        weights = scores.sub_(sums).exp_()
        grad_v[keys] += (weights.to(v.dtype).mT @ upstream).transpose(0, 1)
        by_products = (upstream @ v[keys].permute(1, 2, 0)).float().sub_(mean).mul_(weights).mul_(slope)
        by_products = by_products.to(q.dtype)
        grad_q[rows] = _by_token(by_products @ k[keys].transpose(0, 1), rows.stop - rows.start)
        grad_k[keys] += (by_products.mT @ query).transpose(0, 1)
    return grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype)


forward.register_fake(lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)))
backward.register_fake(lambda grad, saved, *_: tuple(t.new_empty(t.shape) for t in saved[:3]))
