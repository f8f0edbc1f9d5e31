"""Metrics that accumulate on the device. However many there are, two collectives reduce them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from meshwright.errors import InputError
from meshwright.runtime.transfer import upload

Slot = str | tuple[str, tuple[int, ...]]
_STARTS = {"sum": 0.0, "max": -math.inf, "min": math.inf}


class Metric:
    """To write your own: declare `slots`, fill them in `observe`, and read their totals in `compute`."""

    slots: ClassVar[Mapping[str, Slot]] = {}
    """Each slot's reduction (`sum`, `max` or `min`), or that and a shape. An instance may set its own."""

    _values: Mapping[str, Tensor] = {}
    _is_attached = False
    _real: Tensor | None = None

    def update(self, *values: Any) -> None:
        """Call this from a task. A tensor with an entry for each row loses its filler rows."""
        if not self._is_attached:
            raise InputError(f"This {type(self).__name__} is not one of those that Task.metrics returned.")
        if self._real is None or not self._real.any():
            return
        tensors, rows = [_tensor(value) for value in values], self._real.nonzero()[:, 0]
        if len(rows) < len(self._real):
            tensors = [t[upload(rows, t.device)] if t.shape[:1] == self._real.shape else t for t in tensors]
        self.observe(*tensors)

    def observe(self, *values: Any) -> None:
        raise InputError(f"{type(self).__name__} must define observe.")

    def add(self, **contributions: Any) -> None:
        """Reduce a value into each named slot."""
        for name, value in contributions.items():
            if name not in self.slots:
                raise InputError(
                    f"{type(self).__name__} has no slot {name!r}; it has {', '.join(self.slots)}."
                )
            total, reduction = self._values[name], _parse(self.slots[name])[0]
            value = upload(_tensor(value), total.device)
            if reduction == "sum":
                total += value
            else:  # Minima are kept negated, so that they share the maxima's collective.
                total.copy_(torch.maximum(total, value if reduction == "max" else -value.double()))

    def compute(self, totals: dict[str, Tensor]) -> Any:
        """A number, or a tree or tensor of them, from the slots reduced over all ranks. None logs nothing."""
        raise InputError(f"{type(self).__name__} must define compute.")


class Sum(Metric):
    """The sum of the values given to `update(values)`."""

    slots: ClassVar = {"total": "sum"}

    def observe(self, *values: Tensor) -> None:
        self.add(total=values[0].sum(dtype=torch.float64))

    def compute(self, totals: dict[str, Tensor]) -> Any:
        return totals["total"]


class Mean(Metric):
    """The mean of `update(values)` or `update(values, weights)`, with a weight for each value or row."""

    slots: ClassVar = {"total": "sum", "weight": "sum"}

    def observe(self, *values: Tensor) -> None:
        value = values[0].double()
        weight = values[1] if len(values) > 1 else value.new_ones(())
        value = upload(value, weight.device) if value.is_cpu else value  # Either may be a number on the host.
        weight = upload(weight, value.device)
        if 0 < weight.ndim < value.ndim:  # One weight a row. Broadcasting would match the last dim instead.
            weight = weight.view(*weight.shape, *[1] * (value.ndim - weight.ndim))
        weighted = torch.where(weight != 0, value * weight, 0)
        self.add(total=weighted.sum(), weight=weight.expand_as(weighted).sum(dtype=torch.float64))

    def compute(self, totals: dict[str, Tensor]) -> Any:
        return totals["total"] / totals["weight"] if totals["weight"] else None


class Accuracy(Mean):
    """`update(predictions, labels)`: classes, or scores with the classes last. Labels of -100 are ignored."""

    def observe(self, *values: Tensor) -> None:
        predictions, labels = values
        classes = predictions.argmax(-1) if predictions.ndim > labels.ndim else predictions
        if classes.shape != labels.shape:
            shapes = f"{tuple(predictions.shape)} and labels of shape {tuple(labels.shape)}"
            raise InputError(f"Accuracy cannot match predictions of shape {shapes}.")
        super().observe(classes == labels, labels != -100)


class Max(Metric):
    """The largest value given to `update(values)`."""

    slots: ClassVar = {"extreme": "max"}

    def observe(self, *values: Tensor) -> None:
        if values[0].numel():
            self.add(extreme=values[0].max() if self.slots["extreme"] == "max" else values[0].min())

    def compute(self, totals: dict[str, Tensor]) -> Any:
        return None if totals["extreme"] == _STARTS[str(self.slots["extreme"])] else totals["extreme"]


class Min(Max):
    """The smallest value given to `update(values)`."""

    slots: ClassVar = {"extreme": "min"}


def _tensor(value: Any) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None).detach()


def _parse(slot: Slot) -> tuple[str, tuple[int, ...]]:
    reduction, shape = (slot, ()) if isinstance(slot, str) else slot
    if reduction not in _STARTS:
        raise InputError(f"A metric's slot is reduced by sum, max or min, not {reduction!r}.")
    return reduction, shape


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The path and value of each leaf of a tree: `{"a": {"b": [x]}}` gives `("a/b/0", x)`."""
    if isinstance(tree, Tensor):
        tree = tree.tolist()
    if isinstance(tree, Mapping | list | tuple):
        for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(branch, f"{path}/{key}" if path else str(key))
    elif tree is not None:
        yield path, tree


class MetricSet:
    """A tree of metrics whose slots are views of one buffer: row 0 is summed, and row 1 takes maxima."""

    def __init__(self, tree: Any, device: torch.device) -> None:
        self.tree, self._metrics = tree, dict(leaves(tree))
        self._places: dict[tuple[str, str], tuple[int, slice, tuple[int, ...]]] = {}
        used = [0, 0]
        for name, metric in self._metrics.items():
            if not isinstance(metric, Metric):
                raise InputError(f"The task's metric {name!r} is a {type(metric).__name__}, not a Metric.")
            for key, (reduction, shape) in ((key, _parse(slot)) for key, slot in metric.slots.items()):
                row = int(reduction != "sum")
                self._places[name, key] = row, slice(used[row], used[row] + math.prod(shape)), shape
                used[row] += math.prod(shape)
        self._used = used
        self.buffer = torch.empty(2, max(used), dtype=torch.float64, device=device)
        self._values = {name: self._views(self.buffer, name) for name in self._metrics}
        self.reset()

    def focus(self, real: Tensor | None) -> None:
        """Tell the metrics which rows of the next updates are real, by a host mask. None drops them all."""
        # Also set their buffers, since a task may use the same objects in training and in evaluation.
        for name, metric in self._metrics.items():
            metric._values, metric._real, metric._is_attached = self._values[name], real, True

    def reset(self) -> None:
        self.buffer[0], self.buffer[1] = 0, -math.inf

    def reduce(self, group: dist.ProcessGroup | None) -> Tensor:
        """A copy of the buffer, reduced over the ranks. It is still on the device."""
        totals = self.buffer.clone()
        for row, op in enumerate((dist.ReduceOp.SUM, dist.ReduceOp.MAX)):
            if group is not None and self._used[row]:
                dist.all_reduce(totals[row], op, group)
        return totals

    def compute(self, totals: Tensor) -> dict[str, float]:
        values = {}
        for name, metric in self._metrics.items():
            slots = self._views(totals, name)
            values[name] = metric.compute(
                {k: -v if _parse(metric.slots[k])[0] == "min" else v for k, v in slots.items()}
            )
        return {name: float(value) for name, value in leaves(values)}

    def _views(self, buffer: Tensor, name: str) -> dict[str, Tensor]:
        places = {key: self._places[name, key] for key in self._metrics[name].slots}
        return {key: buffer[row, columns].view(shape) for key, (row, columns, shape) in places.items()}
