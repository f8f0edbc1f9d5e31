import pytest
import torch

from meshwright.kernels import attention, blockwise, grouped, products, sinks
from tests.reference import attention_case, plain_attention


@pytest.mark.parametrize("kernel", [attention.cpu_attention, attention.portable_attention])
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("strip", [2, 96])
def test_attention_keeps_to_its_spans(kernel, window, strip, monkeypatch):
    monkeypatch.setattr(attention, "_STRIP", strip)
    inputs, spans = attention_case()
    found, expected = kernel(*inputs, spans, window), plain_attention(*inputs, spans, window)
    upstream = torch.randn_like(found)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, upstream) for out in (found, expected)))


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize(
    ("passes", "cap", "has_sinks"),
    [
        (sinks.CPU_PASSES, None, True),
        (sinks.blockwise_passes(), None, True),
        (sinks.blockwise_passes(0.7), 0.7, False),
        (sinks.blockwise_passes(0.7), 0.7, True),
    ],
)
def test_attention_with_sinks_or_a_cap_is_right_and_saves_no_scores(
    passes, cap, has_sinks, window, monkeypatch
):
    monkeypatch.setattr(blockwise, "_STRIP", 2)
    inputs, spans = attention_case()
    scores, saved = torch.randn(4, requires_grad=True) if has_sinks else None, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        found = passes(*inputs, spans, window, scores)
    expected, upstream = plain_attention(*inputs, spans, window, cap, scores), torch.randn_like(found)
    leaves = [*inputs, scores] if has_sinks else inputs
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, leaves, upstream) for out in (found, expected)))
    assert {shape[1:] for shape in saved} <= {(4, 16), (2, 16), (4,), ()}


def test_attention_is_right_when_the_last_dimension_is_strided():
    inputs, spans = attention_case()
    strided = [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in inputs]
    torch.testing.assert_close(
        attention.cpu_attention(*strided, spans, None), plain_attention(*inputs, spans, None)
    )


@pytest.mark.parametrize("window", [None, 3])
def test_the_gpu_attention_call_has_the_right_shapes_both_ways(window):
    inputs, spans = attention_case(torch.bfloat16, "meta")
    out = attention.flash_attention(*inputs, spans, window)
    assert out.shape == inputs[0].shape
    assert [grad.shape for grad in torch.autograd.grad(out.sum(), inputs)] == [t.shape for t in inputs]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN.")
@pytest.mark.parametrize("sizes", [(300, 129, 257), (0, 8, 8), (5, 4, 3)])
def test_onednn_products_equal_plain_ones(sizes):
    tokens, width, outputs = sizes
    torch.manual_seed(0)
    x, weight = (
        torch.randn(tokens, width, requires_grad=True),
        torch.randn(outputs, width, requires_grad=True),
    )
    upstream = torch.randn(outputs, tokens).T
    results = [
        (out, *torch.autograd.grad(out, (x, weight), upstream))
        for out in (products.onednn_linear(x, weight), x @ weight.T)
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "kernel", [grouped.GROUPED_MM, grouped.looped(), grouped.looped(torch.backends.mkldnn.is_available())]
)
@pytest.mark.parametrize("counts", [[3, 0, 270], [0, 0, 0]])
def test_grouped_products_take_odd_sizes_and_empty_groups(kernel, counts):
    torch.manual_seed(0)
    x, weights = (
        torch.randn(sum(counts), 127, requires_grad=True),
        torch.randn(3, 129, 127, requires_grad=True),
    )
    found = kernel(x, weights, torch.tensor(counts).cumsum(0, dtype=torch.int32))
    expected = torch.cat([rows @ weight.T for rows, weight in zip(x.split(counts), weights, strict=True)])
    results = [(out, *torch.autograd.grad(out.square().mean(), (x, weights))) for out in (found, expected)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_the_gpu_grouped_product_needs_no_value_on_the_host():
    x, weights = (
        torch.empty(s, device="meta", dtype=torch.bfloat16, requires_grad=True)
        for s in ((40, 16), (4, 24, 16))
    )
    out = grouped.GROUPED_MM(x, weights, torch.empty(4, device="meta", dtype=torch.int32))
    assert [g.shape for g in torch.autograd.grad(out, (x, weights), torch.empty_like(out))] == [
        x.shape,
        weights.shape,
    ]
