"""The trainer's global order for a `DataLoader` of the user's own."""

from collections.abc import Iterator
from dataclasses import dataclass

from meshwright.data.batches.order import DataOrder
from meshwright.errors import InputError
from meshwright.runtime.mesh import Axis


@dataclass(frozen=True)
class Sampler:
    """This rank's indices, a list for each step. An epoch's last batch is filled from the next epoch."""

    samples: int
    global_batch_size: int
    steps: int
    start: int
    seed: int
    shuffle: bool
    dp: Axis

    def __post_init__(self) -> None:
        if self.samples < 1:
            raise InputError("The dataset is empty.")
        if self.start < 0 or self.seed < 0:
            raise InputError(f"start={self.start} and seed={self.seed} must be 0 or more.")
        if self.global_batch_size < 1 or self.global_batch_size % self.dp.size:
            raise InputError(
                f"global_batch_size={self.global_batch_size} must be a multiple of the {self.dp.size} "
                "data-parallel ranks, since their gradients are averaged with equal weights."
            )

    def __len__(self) -> int:
        return max(self.steps - self.start, 0)

    def __iter__(self) -> Iterator[list[int]]:
        order, size = DataOrder([self.samples], [1.0], self.seed, self.shuffle), self.global_batch_size
        rows = size // self.dp.size
        for done in range(self.start, self.steps):
            picks, _ = order.take((done * size + self.dp.rank * rows,), rows)
            yield [index for _, index in picks]
