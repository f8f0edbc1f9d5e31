"""Attention over the flat stream, as Transformers' attention and mask interfaces call it.

The mask is the one argument that reaches every attention layer, so the documents travel in its place.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.kernels.attention import Spans, portable_attention
from meshwright.kernels.choose import Kernels
from meshwright.kernels.sinks import blockwise_passes
from meshwright.parallel.collectives import gather_over
from meshwright.runtime.mesh import Axis

NAME = "meshwright"


class Unsuited(Exception):
    """The model asks something of attention that the stream cannot give."""


class Window:
    """What the model gets when it asks for a mask. One that computes with its mask fails on it."""

    def __init__(self, local_size: int | None = None, **_: Any) -> None:
        self.size = local_size

    def __getitem__(self, index: tuple[Any, ...]) -> "Window":
        if not all(part is ... or part in (slice(None), slice(0, None)) for part in index):
            raise Unsuited("it cuts its attention mask")
        return self


class Documents(NamedTuple):
    """What a block gets in place of a `Window`."""

    spans: Spans
    host_spans: Spans
    keys: Tensor | None
    """Under cp: which of all ranks' keys the spans read."""
    window: int | None
    kernels: Kernels
    cp: Axis


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, dim] to [1, tokens, heads, dim]. `s_aux` holds the sinks."""
    documents, is_plain = attention_mask, softcap is None and s_aux is None
    if not isinstance(documents, Documents) or len(query) != 1:
        raise Unsuited("it makes its own attention mask")
    if unknown := [name for name, other in others.items() if isinstance(other, Tensor)]:
        raise Unsuited(f"its attention takes {unknown[0]}")
    if not is_plain and dropout:
        raise Unsuited("its attention has dropout together with sinks or a cap")
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    if (head_share := getattr(module, "head_share", None)) is not None:
        group = getattr(module, "num_key_value_groups", 1)
        k, v, s_aux = _own_heads(head_share, q.shape[1], group, k, v, s_aux)
    if not (torch.compiler.is_compiling() or _fits(q, k, v, documents)):
        raise Unsuited("its attention runs on other tokens than its input")
    if documents.keys is not None:
        joined = gather_over(torch.cat([k, v], -1), documents.cp).index_select(0, documents.keys)
        k, v = joined.split([k.shape[-1], v.shape[-1]], -1)

    # The kernels want one size of head, and scale by its root.
    size, value_size = max(q.shape[-1], v.shape[-1]), v.shape[-1]
    factor = (q.shape[-1] ** -0.5 if scaling is None else scaling) * size**0.5
    q = q if abs(factor - 1) < 1e-9 else q * factor
    q, k, v = (F.pad(t, (0, size - t.shape[-1])) if t.shape[-1] < size else t for t in (q, k, v))
    if softcap is not None:
        out = blockwise_passes(softcap)(q, k, v, documents.host_spans, documents.window, s_aux)
    elif s_aux is not None:
        out = documents.kernels.attention_with_sinks(q, k, v, documents.spans, documents.window, s_aux)
    elif dropout:
        out = portable_attention(q, k, v, documents.host_spans, documents.window, dropout)
    else:
        out = documents.kernels.attention(q, k, v, documents.spans, documents.window)
    return (out if value_size == size else out[..., :value_size]).unsqueeze(0).contiguous(), None


def _fits(q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> bool:
    """On other shapes the CPU's kernel would end the process."""
    return len(q) == len(k) == len(v) == int(documents.host_spans.q[-1]) and q.shape[1] % k.shape[1] == 0


def _own_heads(
    tp: Axis, heads: int, group: int, k: Tensor, v: Tensor, sinks: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Under tp, pick what this rank's query `heads` need of the tensors that are not split."""
    first = tp.rank * heads
    if k.shape[1] * group != heads:  # There are too few key heads to split, so each rank has them all.
        mine = [(first + head) // group for head in range(heads)]
        mine = mine[:1] if mine[0] == mine[-1] else mine
        k, v = (torch.stack([tensor[:, head] for head in mine], dim=1) for tensor in (k, v))
    return k, v, None if sinks is None else sinks[first : first + heads]


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, Window)
