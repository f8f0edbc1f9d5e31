"""Casting weights for export, and measuring how much of what was learned the cast loses."""

import math
from dataclasses import dataclass

import torch

from meshwright.errors import InputError
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Box
from meshwright.weights.lazy import LazyTensor


@dataclass
class Rounding:
    """Casts tensors, and sums the squares of what training and rounding changed in those that are read."""

    dtype: torch.dtype | None
    """None gives each tensor the dtype that it has in the source."""
    learned: float = 0.0
    lost: float = 0.0

    def cast(self, name: str, tensor: LazyTensor, before_training: LazyTensor | None) -> LazyTensor:
        if not tensor.dtype.is_floating_point:
            return tensor
        dtype = self.dtype or (before_training.dtype if before_training else torch.float32)

        def read(box: Box) -> torch.Tensor:
            exact = tensor.read(box)
            rounded = exact.to(dtype)
            if dtype == torch.float16 and (rounded.isinf() & exact.isfinite()).any():
                raise InputError(f"{name} has values beyond the range of float16; use bfloat16 or float32.")
            if before_training and dtype.itemsize < exact.dtype.itemsize:
                self.learned += float((exact - before_training.read(box)).square_().nansum())
                self.lost += float((exact - rounded).square_().nansum())
            return rounded

        return LazyTensor(tensor.shape, dtype, read)

    def lost_share(self, runtime: Runtime) -> float:
        """‖rounded − trained‖ / ‖trained − source‖, over all ranks. A collective call."""
        lost, learned = runtime.all_reduce([self.lost, self.learned], "sum")
        return math.sqrt(lost / learned) if learned else 0.0
