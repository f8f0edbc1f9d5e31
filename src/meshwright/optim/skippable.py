"""The base class of the package's optimizers, which scale gradients and skip steps on the device."""

import torch
from torch import Tensor


class SkippableOptimizer(torch.optim.Optimizer):
    factor: Tensor
    """What the next step multiplies the gradients by."""
    applies: Tensor
    """If it is false, the next step leaves the weights and the state as they are."""

    def store(self, target: Tensor, values: Tensor) -> None:
        """Write `values` to `target`, unless the step is skipped."""
        torch.where(self.applies, values, target, out=target)

    def forget_step(self) -> None:
        """Undo what the host counted for the last step, which turned out to be skipped."""
