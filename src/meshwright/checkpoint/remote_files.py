"""Reading parts of a safetensors file in a store, by ranges of bytes, as `safe_open` reads a local one."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import safetensors.torch
import torch

from meshwright.runtime.urls import Url


class RemoteFile:
    def __init__(self, url: Url) -> None:
        self.url = url

    @cached_property
    def _header(self) -> tuple[int, dict[str, Any]]:
        size = int.from_bytes(self.url.read_bytes(0, 8), "little")
        return 8 + size, json.loads(self.url.read_bytes(8, 8 + size))

    def get_slice(self, key: str) -> "_RemoteTensor":
        start, entries = self._header
        return _RemoteTensor(self.url, start, entries[key])


@dataclass(frozen=True)
class _RemoteTensor:
    url: Url
    data_start: int
    entry: dict[str, Any]

    def get_shape(self) -> list[int]:
        return self.entry["shape"]

    def __getitem__(self, slices: Any) -> torch.Tensor:
        """It downloads the whole rows that the slices touch, and reads them as a file of their own."""
        shape, (start, stop) = self.entry["shape"], self.entry["data_offsets"]
        if shape:
            rows, row_bytes = range(shape[0])[slices[0]], (stop - start) // shape[0]
            start, stop, shape = (
                start + rows.start * row_bytes,
                start + rows.stop * row_bytes,
                [len(rows), *shape[1:]],
            )
        header = json.dumps({"": self.entry | {"shape": shape, "data_offsets": [0, stop - start]}}).encode()
        content = self.url.read_bytes(self.data_start + start, self.data_start + stop)
        values = safetensors.torch.load(len(header).to_bytes(8, "little") + header + content)[""]
        return values[:, *slices[1:]] if shape else values
