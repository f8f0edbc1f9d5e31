import pytest
import torch
import torch.nn.functional as F

from meshwright.kernels.choose import Kernels
from meshwright.kernels.cross_entropy import compiled_cross_entropy, in_place_cross_entropy, log_probs_of
from meshwright.parallel.loss import OutputLayer, cross_entropy_loss, summed_loss, token_losses
from meshwright.runtime.mesh import Axis


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("tokens", "cap"), [(0, None), (1, None), (23, None), (23, 2.0)])
@pytest.mark.parametrize("way", ["summed", "by token", "by token, frozen"])
def test_the_chunked_loss_equals_the_plain_one_and_survives_a_second_backward(
    tokens, cap, fused, way, monkeypatch
):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, 8, requires_grad=True), torch.randn(11, 8, requires_grad=True)
    targets, sizes = torch.randint(11, (tokens,)), []

    def matmul(a, b):
        sizes.append((len(a), b.shape[1]))
        return a @ b

    chunk_loss = compiled_cross_entropy() if fused else in_place_cross_entropy
    kernels = Kernels(matmul=matmul, cross_entropy=chunk_loss, loss_chunk=5)
    bias = torch.randn(11, requires_grad=True) if cap else None
    logits = ((hidden @ weight.T + bias) / cap).tanh() * cap if cap else hidden @ weight.T
    loss, inputs = (
        cross_entropy_loss(targets, kernels, Axis()),
        (hidden, weight, bias) if cap else (hidden, weight),
    )
    if "frozen" in way:
        inputs, weight, bias = (hidden,), weight.detach(), bias.detach() if cap else None
    scales = 0.3 if way == "summed" else torch.randn(tokens)
    function = summed_loss if way == "summed" else token_losses
    found = (scales * function(hidden, OutputLayer(weight, bias, cap), loss, kernels, Axis())).sum()
    expected = (scales * F.cross_entropy(logits, targets, reduction="none")).sum()
    gradients = torch.autograd.grad(expected, inputs)
    torch.testing.assert_close(found, expected)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(found, inputs, retain_graph=True), gradients)
    assert all(rows <= 5 for rows, columns in sizes if columns == 11)


def test_the_small_terms_of_a_large_vocabulary_are_kept():
    """As in GPT-2: logits far below 0, one likely token, and 50,000 that each vanish beside it."""
    torch.manual_seed(0)
    logits = torch.randn(64, 50_000) * 0.1 - 97.5
    logits[:, 0], targets = -80, torch.ones(64, dtype=torch.long)
    _, gradient = in_place_cross_entropy(logits.clone(), targets, None, True)
    (by_autograd,) = torch.autograd.grad(log_probs_of(logits.requires_grad_(), targets).sum(), logits)
    for found in (gradient, by_autograd):
        assert abs(found.double().sum(1).mean()) < 4e-6
