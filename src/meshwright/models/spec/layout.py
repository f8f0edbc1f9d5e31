"""Whether a layout fits the built-in decoder, and where its pipeline is cut."""

import itertools
from collections.abc import Sequence

from meshwright.config.distributed import DistributedConfig, divisors, either
from meshwright.errors import InputError
from meshwright.models.spec.architecture import Architecture
from meshwright.models.spec.parameters import head_flops, layer_flops


class Unfit(InputError):
    """A model cannot take one dimension of a layout."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause or message


def check_layout(arch: Architecture, layout: DistributedConfig) -> None:
    """A layout is refused only when the model's sizes do not divide over it, never for being slow."""
    if arch.heads % layout.tp:
        raise InputError(
            f"distributed.tp={layout.tp} does not divide the model's {arch.heads} attention heads; "
            f"use {either(divisors(arch.heads))}."
        )
    if layout.tp > (narrowest := min(arch.vocab_size, arch.intermediate_size)):
        raise InputError(f"distributed.tp={layout.tp} is more than a matrix's {narrowest} rows; use fewer.")
    if layout.ep > 1 and not arch.experts:
        raise Unfit(
            f"distributed.ep={layout.ep} needs a model with experts, and this has none; use 1.",
            "it has no experts",
        )
    if arch.experts % layout.ep:
        raise InputError(
            f"distributed.ep={layout.ep} does not divide the model's {arch.experts} experts; "
            f"use {either(divisors(arch.experts))}."
        )
    split_layers([1.0] * arch.layers, layout)


def stage_layers(arch: Architecture, layout: DistributedConfig, seq_len: int) -> list[range]:
    """The decoder's layers in each stage, balanced by their FLOPs."""
    return split_layers(layer_flops(arch, seq_len), layout, head_flops(arch))


def split_layers(costs: Sequence[float], layout: DistributedConfig, head_cost: float = 0) -> list[range]:
    """The layers of each stage: as `pp_split` says, or so that the costliest stage is as cheap as can be."""
    layers, stages = len(costs), layout.stage_count
    if layout.pp > 1 and layout.pp_split is not None:
        counts = list(layout.pp_split)
        if sum(counts) != layers or 0 in counts[1:-1]:
            raise InputError(
                f"distributed.pp_split={counts} must add up to the model's {layers} layers, with at least "
                "one in each stage but the first and the last."
            )
    elif layers < stages:
        raise InputError(
            f"distributed.pp={layout.pp} with {layout.pp_schedule} makes {stages} stages, more than the "
            f"model's {layers} layers; use pp of at most {max(layers // layout.stages_per_rank, 1)}."
        )
    else:
        counts = _balance([*costs[:-1], costs[-1] + head_cost], stages)
    return [
        range(stop - count, stop) for count, stop in zip(counts, itertools.accumulate(counts), strict=True)
    ]


def _balance(costs: list[float], stages: int) -> list[int]:
    """Minimise the costliest stage, and then the sum of squares, by dynamic programming."""
    total = [0.0, *itertools.accumulate(costs)]
    best: dict[int, tuple[float, float, list[int]]] = {0: (0.0, 0.0, [])}  # By the layers used so far.
    for stage in range(1, stages + 1):
        best = {
            stop: min(
                (max(worst, cost := total[stop] - total[start]), squares + cost**2, [*counts, stop - start])
                for start, (worst, squares, counts) in best.items()
                if start < stop
            )
            for stop in range(stage, len(costs) - (stages - stage) + 1)
        }
    return best[len(costs)][2]
