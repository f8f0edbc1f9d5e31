import pytest
import torch

import meshwright as mw
from meshwright.launch.local import launch
from meshwright.parallel.collectives import start_gather
from meshwright.parallel.late_gradient import LateGradient
from meshwright.runtime.private import TorchDispatchMode
from meshwright.runtime.session import start_runtime


class Noting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.__name__.partition(".")[0])
        return operator(*args, **kwargs or {})


def _gather_then_multiply(x, weight):
    with start_runtime(mw.DistributedConfig(device="cpu", tp=2)) as runtime:
        axis = runtime.mesh.tp
        mine, weight = x.chunk(2)[axis.rank].clone().requires_grad_(), weight.requires_grad_()
        pending = start_gather(mine, axis)
        late = LateGradient.of(weight, len(x), lambda grad, x: grad.T @ x)
        whole = pending.wait()
        out = late.attach(whole @ weight.detach().T, whole)
        loss = mw.sum_over(out, axis).relu_().square().sum()  # A collective's result may be changed in place.
        with Noting() as noted:
            loss.backward()
    kept = ("mm", "reduce_scatter_tensor", "wait_tensor")
    return [name for name in noted.names if name in kept][-4:], mine.grad, weight.grad


def test_a_weights_gradient_runs_between_the_start_of_an_adjoint_and_its_wait():
    x, weight = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
    orders, by_x, by_weight = zip(*launch(_gather_then_multiply, 2, x.clone(), weight.clone()), strict=True)
    assert orders[0] == orders[1] == ["mm", "reduce_scatter_tensor", "mm", "wait_tensor"]
    inputs = x.clone().requires_grad_(), weight.clone().requires_grad_()
    expected = torch.autograd.grad(2 * (2 * inputs[0] @ inputs[1].T).relu().square().sum(), inputs)
    assert torch.cat(by_x) == pytest.approx(expected[0], rel=1e-5)
    assert sum(by_weight) == pytest.approx(expected[1], rel=1e-5)
