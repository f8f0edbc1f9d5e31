"""The gradient norm, accurate enough to be the same in every layout."""

from collections.abc import Iterable

import torch
from torch import Tensor


def sum_of_squares(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """Sum the squares of all elements in float64.

    torch's float32 norm of a whole matrix is off by 1e-4, by an amount that depends on the shard. The norms
    of single rows are accurate, and need no float64 copy.
    """
    norms = [torch.zeros(1, device=device)]
    for tensor in tensors:
        if tensor.ndim < 2:
            norms.append(tensor.flatten())
        else:
            rows = tensor if tensor.shape[-1] >= 16 else tensor.flatten(1)
            norms.append(torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float32).flatten())
    return torch.cat([norm.to(device) for norm in norms]).double().square().sum()
