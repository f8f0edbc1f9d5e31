"""CUDA operators that have no CPU kernel, or another contract there, written out in float32.

Each function gets the operator's arguments by name, and returns as many of its outputs as have a meaning.
Where a real kernel may leave memory unwritten, these write NaN.
"""

import itertools

import torch

REFERENCES = {}


def _stands_for(*operators):
    def register(function):
        REFERENCES.update(dict.fromkeys(operators, function))
        return function

    return register


@_stands_for("log_sigmoid_forward")
def _log_sigmoid(self):
    """On CUDA its second output is empty."""
    return [-torch.logaddexp(-self.float(), torch.zeros(()))]


@_stands_for("log_sigmoid_backward")
def _log_sigmoid_backward(grad_output, self, buffer):
    return [grad_output.float() * (-self.float()).sigmoid()]


def _attention(query, key, value, bias, scale, grad):
    """On [..., heads, tokens, dim]. Returns the output, or for an output's `grad` the inputs' gradients."""
    group, scale = query.shape[-3] // key.shape[-3], scale or query.shape[-1] ** -0.5
    q, k, v = query.float(), *(t.float().repeat_interleave(group, -3) for t in (key, value))
    p = (q @ k.mT * scale + bias).softmax(-1).nan_to_num()
    if grad is None:
        return [p @ v]
    by_p = grad.float() @ v.mT
    by_scores = p * (by_p - (by_p * p).sum(-1, keepdim=True)) * scale
    shared = by_scores.mT @ q, p.mT @ grad.float()
    return [by_scores @ k, *(t.unflatten(-3, (-1, group)).sum(-3) for t in shared)]


def _causal_bias(queries, keys, reach=-1):
    """The queries are the last tokens of the keys."""
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return torch.where((behind < 0) | ((behind > reach) & (reach >= 0)), -torch.inf, 0)


def _flash_span(query, key, value, reach, scale, grad=None, out=None, log_sums=None):
    """As in the real kernel, backward takes the output and the log-sum-exp that it is given on trust."""
    group, scale = len(query) // len(key), scale or query.shape[-1] ** -0.5
    q, k, v = query.float(), *(t.float().repeat_interleave(group, 0) for t in (key, value))
    scores = q @ k.mT * scale + _causal_bias(q.shape[1], k.shape[1], reach)
    if grad is None:
        return [scores.softmax(-1) @ v, scores.logsumexp(-1)]
    p, grad = (scores - log_sums[..., None]).exp(), grad.float()
    by_scores = p * (grad @ v.mT - (grad * out).sum(-1, keepdim=True)) * scale
    return [by_scores @ k, *(t.unflatten(0, (-1, group)).sum(1) for t in (by_scores.mT @ q, p.mT @ grad))]


@_stands_for("_varlen_attn", "_varlen_attn_backward")
def _variable_length(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, window_size, grad_out=None, **rest):
    assert cu_seq_q.diff().max() <= max_q and cu_seq_k.diff().max() <= max_k, "A span is too long."
    assert (cu_seq_q[-1], cu_seq_k[-1]) == (len(query), len(key)), "Some rows would stay unwritten."
    assert window_size[1] == 0, "Only causal attention is written out."
    given = [] if grad_out is None else [grad_out, rest["out"], rest["lse"].T]
    spans = []
    for (a, b), (c, d) in zip(*map(itertools.pairwise, (cu_seq_q.tolist(), cu_seq_k.tolist())), strict=True):
        parts = [t.transpose(0, 1) for t in (query[a:b], key[c:d], value[c:d], *(t[a:b] for t in given))]
        spans.append(_flash_span(*parts[:3], window_size[0], rest["scale"], *parts[3:]))
    joined = [torch.cat(parts, 1) for parts in zip(*spans, strict=True)]
    return [t.transpose(0, 1) if t.ndim == 3 else t for t in joined]


@_stands_for(
    *("_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward"),
    *("_scaled_dot_product_efficient_attention", "_scaled_dot_product_efficient_attention_backward"),
)
def _batched(query, key, value, is_causal, dropout_p, scale, attn_bias=None, **rest):
    assert not dropout_p, "Dropout in attention is not written out."
    bias = _causal_bias(query.shape[2], key.shape[2]) if is_causal else 0
    bias = bias if attn_bias is None else bias + attn_bias
    return _attention(query, key, value, bias, scale, rest.get("grad_out", rest.get("grad_out_")))


@_stands_for("_fused_rms_norm")
def _rms_norm(input, weight, eps, **_):
    scale = (input.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return [input * scale * weight, scale]


@_stands_for("_fused_rms_norm_backward")
def _rms_norm_backward(grad_out, input, rstd, weight, **_):
    unit, by_unit = input * rstd, grad_out.float() * weight
    by_input = (by_unit - unit * (by_unit * unit).mean(-1, keepdim=True)) * rstd
    return [by_input, (grad_out * unit).flatten(0, -2).sum(0)]


@_stands_for("native_layer_norm")
def _layer_norm(input, normalized_shape, weight, bias, eps):  # CUDA keeps the statistics in float32.
    weight, bias = (t if t is None else t.float() for t in (weight, bias))
    return torch.native_layer_norm(input.float(), normalized_shape, weight, bias, eps)


@_stands_for("native_layer_norm_backward")
def _layer_norm_backward(**arguments):
    exact = {key: value.float() if torch.is_tensor(value) else value for key, value in arguments.items()}
    return torch.ops.aten.native_layer_norm_backward(**exact)


@_stands_for("native_dropout")
def _dropout(input, p, **_):
    kept = torch.rand(input.shape) >= p
    return [input * kept / (1 - p), kept]


@_stands_for("_softmax")
def _softmax(self, dim, **_):
    return [self.float().softmax(dim)]


@_stands_for("_log_softmax")
def _log_softmax(self, dim, out=None, **_):
    values = self.float().log_softmax(dim)
    return [values if out is None else out.copy_(values)]


@_stands_for("_softmax_backward_data")
def _softmax_backward(grad_output, output, dim, **_):
    return [torch._softmax_backward_data(grad_output.float(), output.float(), dim, torch.float32)]


@_stands_for("addmm")
def _add_product(self, mat1, mat2, beta, alpha, out=None, **_):  # Only CUDA has an `out_dtype`.
    values = torch.addmm(self.float(), mat1.float(), mat2.float(), beta=beta, alpha=alpha)
    return [values if out is None else out.copy_(values)]


@_stands_for("mm")
def _product(self, mat2, out=None, **_):  # Most CPUs are far slower in bfloat16.
    dtype = torch.promote_types(self.dtype, torch.float32)
    values = self.to(dtype) @ mat2.to(dtype)
    return [values if out is None else out.copy_(values)]


@_stands_for("histc")
def _histogram(self, bins, min, max):  # Only CUDA takes integers.
    return [self.double().histc(bins, min, max)]


@_stands_for("_scaled_mm", "_scaled_mm_v2")
def _float8_product(self, mat2, scale_a, scale_b, **_):
    scale_a, scale_b = (scale[0] if isinstance(scale, list) else scale for scale in (scale_a, scale_b))
    return [self.float() @ mat2.float() * scale_a * scale_b]


@_stands_for("_grouped_mm")
def _grouped_product(self, mat2, offs, **_):
    groups = list(itertools.starmap(slice, itertools.pairwise([0, *offs.tolist()])))
    a, b = self.float(), mat2.float()
    if b.ndim == 3:
        values = torch.full((len(a), b.shape[2]), torch.nan)
        for rows, matrix in zip(groups, b, strict=True):
            values[rows] = a[rows] @ matrix
        return [values]
    # A weight's gradient. Some GPUs skip a group that has no rows.
    skipped = torch.full((len(a), b.shape[1]), torch.nan)
    return [torch.stack([a[:, rows] @ b[rows] if rows.stop > rows.start else skipped for rows in groups])]
