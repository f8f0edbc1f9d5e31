"""Faults of older torch releases that the runtime mends. `make test-floor` is where these could fail."""

import torch

from meshwright.config import DistributedConfig
from meshwright.runtime.session import start_runtime


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone().mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def test_a_compiled_function_that_works_in_place_keeps_its_gradient():
    x = torch.ones(3, requires_grad=True)
    with start_runtime(DistributedConfig(device="cpu")):
        torch.compile(lambda x: Double.apply(x), backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]
