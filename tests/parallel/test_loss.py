import pytest
import torch
import torch.nn.functional as F

from meshwright.kernels.choose import Kernels
from meshwright.kernels.cross_entropy import compiled_cross_entropy, in_place_cross_entropy
from meshwright.parallel.loss import cross_entropy_sum
from meshwright.runtime.mesh import Axis


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("tokens", [0, 1, 23])
def test_the_chunked_loss_equals_the_plain_one_and_survives_a_second_backward(tokens, fused, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, 8, requires_grad=True), torch.randn(11, 8, requires_grad=True)
    targets, sizes = torch.randint(11, (tokens,)), []

    def matmul(a, b):
        sizes.append((len(a), b.shape[1]))
        return a @ b

    chunk_loss = compiled_cross_entropy() if fused else in_place_cross_entropy
    kernels = Kernels(matmul=matmul, cross_entropy=chunk_loss, loss_chunk=5)
    found = 0.3 * cross_entropy_sum(hidden, weight, targets, kernels, Axis())
    expected = 0.3 * F.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    gradients = torch.autograd.grad(expected, (hidden, weight))
    torch.testing.assert_close(found, expected)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(found, (hidden, weight), retain_graph=True), gradients)
    assert all(rows <= 5 for rows, columns in sizes if columns == 11)
