"""Going through the ways to run a job, and ranking those that fit."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from meshwright.config import Config, DistributedConfig
from meshwright.config.batches import plan_batches
from meshwright.config.distributed import AUTO, divisors
from meshwright.config.hardware import Hardware
from meshwright.errors import InputError
from meshwright.tools.plan.memory import Memory, fullest_rank
from meshwright.tools.plan.speed import StepTime, step_time
from meshwright.tools.plan.workload import Choice, Workload, distinct_ranks

USABLE_MEMORY = 0.92  # The rest is left to the driver, the collectives' buffers and fragmentation.
MAX_GPUS = 1 << 16
MAX_PP = 16
MAX_LAYERS_TO_CUT = 256  # Balancing stages takes time in the square of the layers.
MIN_TOKENS_UNDER_CP = 2048  # A rank's share of a sequence. Less is too little work for each gather.
MAX_LAYOUTS = 400  # The most promising layouts are tried with every micro-batch size and recomputation.
# Settings that follow from the degrees, unless an override fixes them.
DERIVED = {"dp_shard": AUTO, "edp_shard": AUTO, "pp_split": None, "pp_stages_per_rank": None}


class Row(NamedTuple):
    choice: Choice
    memory: Memory
    time: StepTime


def usable_memory(hardware: Hardware) -> float:
    return hardware.memory_gb * 1e9 * USABLE_MEMORY


def choice_of(config: Config, gpus: int) -> Choice:
    """The way to run the job that its config gives."""
    layout, train = config.distributed.resolve(gpus), config.train
    batches = plan_batches(train.global_batch_size, train.micro_batch_size, layout)
    return Choice(layout, batches, train.micro_batch_size, train.recompute)


def rank_choices(work: Workload, gpus: int, held: Collection[str]) -> list[Row]:
    """The choices that fit, fastest first. The `held` settings (`section.key`) keep the job's values."""
    limit, rows = usable_memory(work.hardware), []
    fitting = [c for c in _leanest(work, gpus, held) if fullest_rank(work, c)[1].total <= limit]
    if len(fitting) > MAX_LAYOUTS:
        fitting.sort(key=lambda lean: _best_time(work, lean, held))
    for lean in fitting[:MAX_LAYOUTS]:
        for recompute in _modes(work, held):
            for choice in _by_size(work, lean.layout, recompute, held):
                if (memory := fullest_rank(work, choice)[1]).total > limit:
                    break
                rows.append(Row(choice, memory, step_time(work, choice)))
    return sorted(rows, key=lambda row: (row.time.total, row.memory.total))


def _best_time(work: Workload, lean: Choice, held: Collection[str]) -> float:
    """The shorter of a layout's step times with its smallest and with its largest micro-batch."""
    sizes = list(_by_size(work, lean.layout, lean.recompute, held))
    return min(step_time(work, sizes[index]).total for index in {0, len(sizes) - 1})


def least_memory(work: Workload, gpus: int, held: Collection[str]) -> float:
    return min(fullest_rank(work, choice)[1].total for choice in _leanest(work, gpus, held, replicate=False))


def gpus_needed(work: Workload, gpus: int, held: Collection[str]) -> int | None:
    """The first count on which the job fits, doubling from `gpus`."""
    while (gpus := 2 * gpus) <= MAX_GPUS:
        with contextlib.suppress(InputError):
            if least_memory(work, gpus, held) <= usable_memory(work.hardware):
                return gpus
    return None


def _leanest(work: Workload, gpus: int, held: Collection[str], replicate: bool = True) -> list[Choice]:
    """Each layout with the micro-batch size and the recomputation that need least memory."""
    recompute = _modes(work, held)[-1]
    return [next(_by_size(work, layout, recompute, held)) for layout in _layouts(work, gpus, held, replicate)]


def _modes(work: Workload, held: Collection[str]) -> list[str]:
    return [work.config.train.recompute] if "train.recompute" in held else ["none", "selective", "full"]


def _by_size(
    work: Workload, layout: DistributedConfig, recompute: str, held: Collection[str]
) -> Iterator[Choice]:
    """A choice for each micro-batch size that gives another plan of batches, smallest first."""
    train, seen = work.config.train, set()
    for size in [train.micro_batch_size] if "train.micro_batch_size" in held else (1 << n for n in range(9)):
        if (batches := plan_batches(train.global_batch_size, size, layout)) in seen:
            return
        seen.add(batches)
        yield Choice(layout, batches, size, recompute)


def _layouts(work: Workload, gpus: int, held: Collection[str], replicate: bool) -> list[DistributedConfig]:
    """The valid layouts within the search's bounds, or if there are none, beyond them."""
    found, refusals = [], []
    for bounded in (True, False):
        for changes in _degrees(work, gpus, held, replicate, bounded):
            try:
                layout = work.config.distributed.model_copy(update=changes).resolve(gpus)
                for name, degree in (
                    ("tp", layout.tp),
                    ("ep", layout.ep),
                    ("cp", min(layout.cp, 2)),
                    ("pp", min(layout.pp, 2)),
                ):
                    if refusal := _refusal(work, name, degree):
                        raise refusal
                distinct_ranks(work, layout)
                for other in work.copies:
                    distinct_ranks(other, layout.for_other_model())
                found.append(layout)
            except InputError as error:
                refusals.append(error)
        if found:
            return found
    raise refusals[0]


@functools.lru_cache(1 << 10)
def _refusal(work: Workload, dimension: str, degree: int) -> InputError | None:
    try:
        work.check(DistributedConfig.model_validate({dimension: degree}))
    except InputError as error:
        return error
    return None


def _degrees(
    work: Workload, gpus: int, held: Collection[str], replicate: bool, bounded: bool
) -> Iterator[dict[str, Any]]:
    given, arch, factors = work.config.distributed, work.arch, divisors(gpus)

    def options(name: str, searched: list[Any]) -> list[Any]:
        is_held = f"distributed.{name}" in held and getattr(given, name) != AUTO
        return [getattr(given, name)] if is_held else searched

    derived = {name: options(name, [default])[0] for name, default in DERIVED.items()}
    deepest = MAX_PP if arch.layers <= MAX_LAYERS_TO_CUT else 1
    widest = work.hardware.gpus_per_node if bounded else gpus
    longest = max(work.config.data.seq_len // MIN_TOKENS_UNDER_CP, 1) if bounded else gpus
    for tp, pp, cp, ep in itertools.product(
        options("tp", [d for d in factors if arch.heads % d == 0 and d <= widest]),
        options("pp", [d for d in factors if d <= min(arch.layers, deepest)]),
        options("cp", [d for d in factors if d <= longest and (d.bit_count() == 1 or not bounded)]),
        options(
            "ep", [d for d in factors if (max(w.arch.experts for w in (work, *work.copies)) or 1) % d == 0]
        ),
    ):
        dp, uneven = divmod(gpus, tp * pp * cp)
        if bounded and (uneven or dp > work.config.train.global_batch_size):
            continue  # Some ranks would have no sequence.
        # Shards span all the ranks that are left, or 1, 8, 64, ... of them, or a node.
        spans = {1, 8, 64, 512, max(work.hardware.gpus_per_node // (tp * cp), 1)} if replicate else set()
        copies = sorted({1} | {dp // span for span in spans if dp and dp % span == 0})
        schedules = ["1f1b", "interleaved_1f1b"] if pp > 1 else [given.pp_schedule]
        for dp_replicate in options("dp_replicate", copies if derived["dp_shard"] == AUTO else [AUTO]):
            for schedule in options("pp_schedule", schedules):
                degrees = {"tp": tp, "pp": pp, "cp": cp, "ep": ep, "dp_replicate": dp_replicate}
                yield degrees | derived | {"pp_schedule": schedule}
