"""A plan as JSON and as text."""

import json
import math
from collections.abc import Collection, Sequence
from typing import Any

from meshwright.config.hardware import Hardware
from meshwright.tools.plan.memory import Memory
from meshwright.tools.plan.search import DERIVED, MAX_GPUS, Row, gpus_needed, least_memory, usable_memory
from meshwright.tools.plan.workload import Choice, Workload
from meshwright.tools.tables import format_table

DEGREES = ("pp", "dp_replicate", "dp_shard", "cp", "tp", "ep")
_COLUMNS = [
    *("layout", "micro-batches", "recompute", "GB", "weights+grads+optim+activ"),
    *("step (s)", "compute+comm+bubble", "tokens/s", "MFU", "total"),
]


def settings_of(choice: Choice) -> dict[str, Any]:
    layout = {name: getattr(choice.layout, name) for name in (*DEGREES, "pp_schedule")}
    return layout | {"micro_batch_size": choice.micro_batch_size, "recompute": choice.recompute}


def memory_of(memory: Memory) -> dict[str, Any]:
    return {"memory_bytes": round(memory.total), "memory": {k: round(v) for k, v in memory._asdict().items()}}


def record_of(work: Workload, row: Row, held: Collection[str]) -> dict[str, Any]:
    """A row as JSON. It assumes full sequences, and has no total time if the run's length is in epochs."""
    train, choice, seconds = work.config.train, row.choice, row.time.total
    tokens = train.global_batch_size * work.sequences * work.config.data.seq_len
    steps = train.steps or (train.tokens and math.ceil(train.tokens / tokens))
    peak = work.hardware.tflops * 1e12 * choice.layout.world_size
    overrides = [
        f"{'train' if name in ('micro_batch_size', 'recompute') else 'distributed'}.{name}={value}"
        for name, value in settings_of(choice).items()
        if name != "pp_schedule" or choice.layout.pp > 1
    ]
    for name, default in DERIVED.items():  # What the job file says of them may not suit these degrees.
        value = getattr(work.config.distributed, name)
        if name not in DEGREES and value != default:
            text = json.dumps(value if f"distributed.{name}" in held else default, separators=(",", ":"))
            overrides.append(f"distributed.{name}={text}")
    return {
        **settings_of(choice),
        "micro_batches": choice.batches.count,
        **memory_of(row.memory),
        "step_seconds": seconds,
        "seconds": row.time._asdict(),
        "tokens_per_s": tokens / seconds,
        "mfu": tokens / seconds * work.flops_per_token / peak,
        "total_seconds": steps and steps * seconds,
        "overrides": overrides,
        "notes": work.model.notes(choice.layout),
    }


def table_of(work: Workload, rows: Sequence[Row], held: Collection[str]) -> str:
    lines = [_COLUMNS]
    for row in rows:
        record = record_of(work, row, held)
        lines.append(
            [
                row.choice.layout.describe(),
                f"{row.choice.batches.count} × {row.choice.batches.rows}",
                row.choice.recompute,
                _figure(row.memory.total / 1e9),
                " + ".join(_figure(part / 1e9) for part in row.memory),
                _figure(row.time.total),
                " + ".join(map(_figure, row.time)),
                f"{record['tokens_per_s']:,.0f}",
                f"{record['mfu']:.0%}",
                _duration(record["total_seconds"]),
            ]
        )
    return format_table(lines, right=range(1, len(_COLUMNS)))


def describe(hardware: Hardware, gpus: int) -> str:
    return f"{gpus} × {hardware.name} with {_figure(usable_memory(hardware) / 1e9)} GB each for tensors"


def describe_trace(traced: Memory, estimate: float | None) -> str:
    weights, gradients, state, rest = (_figure(size / 1e9) for size in traced)
    text = f"Traced without compilation: {_figure(traced.total / 1e9)} GB"
    text += f" (estimated: {_figure(estimate / 1e9)})" if estimate else ""
    text += f"\n  its own weights {weights}, gradients {gradients} and optimizer state {state}"
    return text + f"\n  activations, buffers, and gathered weights and their gradients {rest}"


def explain_misfit(work: Workload, gpus: int, held: Collection[str]) -> str:
    least, needed = _figure(least_memory(work, gpus, held) / 1e9), gpus_needed(work, gpus, held)
    text = f"Nothing fits on {describe(work.hardware, gpus)}: the leanest layout needs {least} GB. "
    if needed is None:
        condition = " with these overrides" if held else ""
        return text + f"Nor does it fit on up to {MAX_GPUS:,} devices{condition}."
    return text + f"It fits on {needed} devices."


def _figure(value: float) -> str:
    if value < 0.1:
        return f"{value:.2g}"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for name, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {name}"
    return f"{seconds:.1f} s"
