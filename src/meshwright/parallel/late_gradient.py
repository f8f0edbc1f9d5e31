"""Putting off a weight's gradient until backward has a collective to run it beside.

Autograd runs the nodes that are ready in the reverse of the order in which forward made them. So a node that
is made early in forward runs late in backward. The product's input and its output's gradient reach that
node as the "gradients" of two placeholders, which take no memory. Nothing is computed twice.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

WeightGradient = Callable[[Tensor, Tensor], Tensor]
"""It computes a weight's gradient from the output's gradient and the input."""


class LateGradient(NamedTuple):
    for_input: Tensor
    for_gradient: Tensor

    @staticmethod
    def of(weight: Tensor, rows: int, compute: WeightGradient) -> "LateGradient | None":
        """Backward computes the gradient of `weight` [..., outputs, inputs] when it is back at this call.

        It returns None if the weight gets no gradient.
        """
        if not (weight.requires_grad and torch.is_grad_enabled()):
            return None
        return LateGradient(*_Compute.apply(weight, rows, compute))

    def attach(self, product: Tensor, x: Tensor) -> Tensor:
        """Mark the `product` of `x` and the detached weight, so that backward hands its gradient over."""
        return _HandOver.apply(product, x.detach(), self.for_input, self.for_gradient)


class _Compute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: int, compute: WeightGradient) -> tuple[Tensor, Tensor]:
        ctx.compute, (outputs, inputs) = compute, weight.shape[-2:]
        for_input = weight.new_empty_strided((rows, inputs), (0, 0))
        return for_input, weight.new_empty_strided((rows, outputs), (0, 0))

    @staticmethod
    def backward(ctx: Any, x: Tensor, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.compute(grad, x), None, None


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, product: Tensor, x: Tensor, for_input: Tensor, for_gradient: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return product.view_as(product)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        return grad, None, ctx.saved_tensors[0], grad
