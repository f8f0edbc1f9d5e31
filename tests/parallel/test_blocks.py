"""Recomputation of blocks that meshwright did not write."""

import copy

import pytest
import torch
from torch import nn

from meshwright.parallel.blocks import recompute


class InPlace(nn.Module):
    """As Transformers' routers do, it changes the results of a product and of `topk` in place."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(3, 8)

    def forward(self, x):
        scores = self.up(x)
        scores += x
        best = scores.softmax(-1).topk(3).values
        best /= best.sum(-1, keepdim=True)
        return self.down(best).relu_()


@pytest.mark.parametrize("mode", ["selective", "full"])
def test_a_block_may_change_results_in_place(mode):
    torch.manual_seed(0)
    plain, x = InPlace(), torch.randn(5, 8)
    recomputed = copy.deepcopy(plain)
    recompute(recomputed, mode)
    found, expected = (torch.autograd.grad(m(x).square().sum(), m.parameters()) for m in (recomputed, plain))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
