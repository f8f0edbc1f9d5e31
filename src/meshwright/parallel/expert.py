"""Expert parallel: tokens travel to the ranks that hold their experts, and back (arXiv:2006.16668)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshwright.parallel.collectives import exchange_over
from meshwright.runtime.mesh import Axis

Experts = Callable[[Tensor, Tensor], Tensor]
"""Takes rows sorted by local expert, and how many rows each expert has."""


def run_experts(x: Tensor, choices: Tensor, experts: Experts, total: int, axis: Axis) -> Tensor:
    """The chosen experts' outputs: [tokens, hidden] and [tokens, k] give [tokens, k, hidden]."""
    flat = choices.flatten()
    counts = flat.new_zeros(total).scatter_add_(0, flat, torch.ones_like(flat))  # `bincount` would sync.
    order, inverse = _sorting(flat)
    rows = _Permute.apply(x, order, inverse, choices.shape[1])
    rows = experts(rows, counts) if axis.size == 1 else _run_remotely(rows, counts, experts, axis)
    return _Permute.apply(rows, inverse, order, 1).unflatten(0, choices.shape)


def _run_remotely(rows: Tensor, counts: Tensor, experts: Experts, axis: Axis) -> Tensor:
    outgoing = counts.view(axis.size, -1)  # [rank, its expert]
    incoming = exchange_over(outgoing, axis, [1] * axis.size, [1] * axis.size)  # [rank, my expert]
    send, receive = torch.stack([outgoing, incoming]).sum(2).tolist()  # The layer's one host synchronisation.
    rows = exchange_over(rows, axis, send, receive)
    # They arrive sorted by sender first; the experts want them sorted by expert.
    expert_ids = torch.arange(incoming.shape[1], device=rows.device).repeat(axis.size)
    order, inverse = _sorting(expert_ids.repeat_interleave(incoming.flatten(), output_size=len(rows)))
    rows = experts(_Permute.apply(rows, order, inverse, 1), incoming.sum(0))
    return exchange_over(_Permute.apply(rows, inverse, order, 1), axis, receive, send)


def _sorting(keys: Tensor) -> tuple[Tensor, Tensor]:
    order = keys.argsort(stable=True)
    return order, torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


class _Permute(torch.autograd.Function):
    """Reorders `copies` copies of each row. Backward is a gather too, not indexing's atomic adds."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return x.index_select(0, order // copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        grad = grad.index_select(0, ctx.saved_tensors[0])
        return grad if ctx.copies == 1 else grad.unflatten(0, (-1, ctx.copies)).sum(1), None, None, None
