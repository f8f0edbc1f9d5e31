"""How a step's sequences are dealt into micro-batches."""

from dataclasses import dataclass

from meshwright.config.distributed import DistributedConfig


@dataclass(frozen=True)
class BatchPlan:
    """Every data-parallel rank runs `count` micro-batches of at most `rows` sequences."""

    ranks: int
    count: int
    rows: int
    fixed_shape: bool
    """Whether filler rows bring every micro-batch up to `rows`, as a pipeline needs."""

    def deal(self, sequences: int, rank: int) -> list[range]:
        """The places in the global batch that each micro-batch of `rank` takes. Some may be empty."""
        mine = share(sequences, self.ranks, rank)
        return [
            mine[part.start : part.stop]
            for part in (share(len(mine), self.count, i) for i in range(self.count))
        ]


def share(total: int, parts: int, index: int) -> range:
    """Cut `range(total)` into `parts` whose lengths differ by at most one, and return part `index`."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


def plan_batches(global_batch_size: int, micro_batch_size: int, layout: DistributedConfig) -> BatchPlan:
    most = -(-global_batch_size // layout.dp)
    count = -(-most // micro_batch_size)
    if layout.pp > 1:
        # Fewer micro-batches than stages would leave ranks idle, and most schedules refuse it.
        count = max(count, layout.stage_count if layout.pp_schedule == "zbv" else layout.pp)
        if layout.pp_schedule.startswith("interleaved"):
            count += -count % layout.pp
    return BatchPlan(layout.dp, count, -(-most // count), fixed_shape=layout.pp > 1)
