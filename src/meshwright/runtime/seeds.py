"""Seeds derived from the job's seed and a place in the run, so that no generator's state is saved."""

import hashlib
import random

import numpy as np
import torch


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seed_torch(device: torch.device, *parts: int | str) -> None:
    """Seed the host's generator and this rank's device. `torch.manual_seed` visits every device, slowly."""
    seed = derive_seed(*parts)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def seed_host(*parts: int | str) -> None:
    """Seed the generators that a user's code may draw from: Python's, numpy's and torch's."""
    seed = derive_seed(*parts)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
