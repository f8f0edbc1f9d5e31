"""Checking that all ranks were given the same data.

Each rank takes its own places from one global order. So a dataset that shards itself would lose samples, and
held-out sets of different lengths would leave some ranks waiting for the others.
"""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from meshwright.data.batches.datasets import Datasets, IndexedIterable, ListedIterable
from meshwright.errors import InputError
from meshwright.runtime.session import Runtime

COMPARED_ITEMS = 64
_ADVICE = (
    "Give every rank all of the data, in the same order; meshwright divides it. For random choices, use the "
    "global generators of Python, numpy or torch, which it seeds, or a fixed seed."
)


class _Summary(NamedTuple):
    length: int = 0
    digest: str = ""


def check_same_data(datasets: Datasets, runtime: Runtime, seed: int = 0, total_samples: int = 0) -> None:
    """Compare a user's datasets over the ranks: their lengths, and the items of those that are iterables."""
    if datasets.corpus is not None or not runtime.is_distributed:
        return
    mine = {}
    with runtime.raise_on_all_ranks():
        for source in datasets.sources:
            if isinstance(source, IndexedIterable):
                source = source.read_ahead(min(COMPARED_ITEMS, total_samples), seed)
            mine["The training data"] = _summarize(source)
        for name, dataset in datasets.eval.items():
            mine[f"The held-out set {name!r}" if name else "The held-out data"] = _summarize(dataset)
    first, *others = runtime.all_gather_objects(mine)
    for rank, other in enumerate(others, 1):
        for name in first | other:
            a, b = first.get(name, _Summary()), other.get(name, _Summary())
            if a.length != b.length:
                raise InputError(
                    f"{name} has {a.length:,} items on rank 0 and {b.length:,} on rank {rank}. {_ADVICE}"
                )
            if a.digest != b.digest:
                raise InputError(f"{name} has other items on rank {rank} than on rank 0. {_ADVICE}")


def _summarize(dataset: Any) -> _Summary:
    digest = hashlib.sha256()
    for part in _content(dataset) if isinstance(dataset, ListedIterable) else ():
        digest.update(part)
    return _Summary(len(dataset), digest.hexdigest())


def _content(value: Any) -> Iterator[bytes]:
    """A sample's values as bytes. A pickle would not do, since it differs between equal tensors."""
    is_ids = isinstance(value, list) and set(map(type, value)) == {int}
    if is_ids or isinstance(value, str | bytes | int | float):
        yield ascii(value).encode() + b","
    elif isinstance(value, torch.Tensor):
        tensor = value.float() if value.is_floating_point() else value  # numpy has no bfloat16.
        yield tensor.to_dense().numpy(force=True).tobytes()
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _content(item)
    elif isinstance(value, Mapping):
        yield from _content([value[key] for key in sorted(value, key=str)])
    elif is_dataclass(value) and not isinstance(value, type):
        yield from _content([getattr(value, field.name) for field in fields(value)])
    elif hasattr(value, "__array_interface__"):  # A numpy array or an image.
        array = np.asarray(value)
        yield from _content(array.tolist()) if array.dtype.hasobject else [array.tobytes()]
    else:  # Of any other object, only the plain attributes are sure to be equal between processes.
        plain = str | int | float | torch.Tensor | np.ndarray
        yield from _content({k: v for k, v in getattr(value, "__dict__", {}).items() if isinstance(v, plain)})
