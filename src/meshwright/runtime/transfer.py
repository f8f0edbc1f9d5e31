"""Copies between the host and the device that do not make the host wait."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device without making the host wait."""
    return pinned(tensor, device).to(device, non_blocking=True)


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor in memory that `device` can read by itself. Any thread may call this."""
    if device.type != "cuda" or tensor.device.type != "cpu":
        return tensor
    with torch.cuda.device(device):
        return tensor.pin_memory()


class Download:
    """Queues copies of some tensors to the host. However many they are, the host waits only once."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._copies = [None if t is None else t.to("cpu", non_blocking=True) for t in tensors]
        self._done = None
        for device in {t.device for t in tensors if t is not None and t.device.type != "cpu"}:
            self._done = torch.accelerator.current_stream(device).record_event()

    def wait(self) -> list[Any]:
        """Wait for the copies and return them. Work that was queued after them may still be running."""
        if self._done is not None:
            self._done.synchronize()
        return self._copies
