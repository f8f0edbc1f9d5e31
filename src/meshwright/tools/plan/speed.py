"""The time of a step, from the work of each rank and the speeds of the hardware.

A product takes its FLOPs at the device's sustained rate plus its operands at the memory's; element-wise work
takes its bytes; a collective takes its bytes over the slowest link of its ring, plus a delay for each hop.
"""

import functools
import math
from typing import NamedTuple

from meshwright.config.hardware import Hardware
from meshwright.models.spec.parameters import local_shape, mean_keys
from meshwright.tools.plan.workload import (
    Choice,
    Layer,
    LayerSettings,
    StageContents,
    Weight,
    Workload,
    distinct_ranks,
    sizes_of,
    spread,
    units_of,
)

ATTENTION_EFFICIENCY = 0.55  # Flash attention's rate as a share of large products', which softmax lowers.
MEMORY_EFFICIENCY = 0.8  # The share of the memory's bandwidth that a streaming kernel reaches.
LINK_EFFICIENCY = 0.5  # The share of NVLink that a collective gets inside a step, waits for peers included.
NETWORK_EFFICIENCY = 0.8  # The same for the network, where the wire is the limit.
LINK_DELAY, NETWORK_DELAY = 2e-6, 6e-6  # Seconds for each hop of a ring.
INTERFERENCE = 0.2  # The share of a hidden collective's time that it still takes from the kernels beside it.
UNFUSED_TRAFFIC = 2.5  # How much more memory element-wise work moves when it is not compiled.
HOST_LINK, HOST_MEMORY = 25e9, 40e9  # A rank's bytes a second over PCIe, and in the host's memory.
LAUNCH_SECONDS = {True: 0.4e-3, False: 0.8e-3}  # The host's time for one pass of a layer, compiled or not.


class StepTime(NamedTuple):
    """Seconds on the slowest rank."""

    compute: float
    communication: float
    """Only the part that does not overlap with compute."""
    bubble: float

    @property
    def total(self) -> float:
        return sum(self)


def step_time(work: Workload, choice: Choice) -> StepTime:
    ranks = distinct_ranks(work, choice.layout)
    own = max((_rank_time(work, choice, stages) for stages in ranks), key=sum)
    passes = [step_time(other, choice.for_pass) for other in work.passes]
    return StepTime(*map(sum, zip(own, *passes, strict=True)))


def _rank_time(work: Workload, choice: Choice, stages: tuple[StageContents, ...]) -> StepTime:
    layout, part, count, hardware = choice.layout, choice.layer_settings, choice.batches.count, work.hardware
    arch = work.arch
    compute = blocking = gather = reduce = replicate = update = ends = 0.0
    for stage in stages:
        owners: list[tuple[Layer | tuple[Weight, ...], int]] = [(work.tables(stage.first, stage.last), 1)]
        for layer, n in stage.layers:
            busy, waiting = _layer_time(work, layer, part)
            compute, blocking = compute + n * busy, blocking + n * waiting
            owners.append((layer, n))
        compute += _head_time(work, part) if stage.last and not work.scores else 0
        stream = sizes_of(work, False, part).whole * work.itemsize
        blocking += 2 * (stage.first + stage.last) * _ring(hardware, stream, part.tp, 1)
        for owner, n in owners:
            for unit in units_of(work, owner, part.tp, part.ep):
                (shards, copies), stride = spread(layout, unit), part.ep if unit.experts else part.tp
                summed = unit.trained * work.reduce_itemsize
                into = _ring(hardware, unit.size * work.itemsize, shards, stride)
                out = _ring(hardware, summed, shards, stride)
                gather += (
                    n
                    * into
                    * (2 if choice.reshards and isinstance(owner, Layer) and not work.forward_only else 1)
                )
                reduce += n * out
                replicate += n * 2 * _ring(hardware, summed / shards, copies, stride * shards)
                # Nothing runs beside the tables' own gather and reduction.
                ends += 0 if isinstance(owner, Layer) else into + out
                # AdamW reads four numbers and writes three, after one read for the norm.
                traffic = unit.trained / shards * (8 * 4 if work.main_itemsize == 4 else 160)
                if work.config.optimizer.offload:  # Gradients go down and weights up, in float32.
                    update += n * (8 * unit.trained / shards / HOST_LINK + traffic / HOST_MEMORY)
                else:
                    update += n * _streaming(hardware, traffic)
                # Five Newton-Schulz steps of three products each, shared among the ranks that hold a matrix.
                side = min(arch.hidden_size, arch.expert_size) if unit.experts else arch.hidden_size
                update += n * 25 * side * unit.for_muon / (shards * copies) / _rate(hardware)
                # Each micro-batch adds its gradients to the sum so far.
                adding = unit.trained * (work.itemsize + 2 * work.main_itemsize)
                compute += n * _streaming(hardware, adding)

    def exposed(transfer: float, beside: float) -> float:
        return max(transfer - beside * (1 - INTERFERENCE), transfer * INTERFERENCE)

    busy = compute + blocking
    if layout.pp > 1:  # A pipeline gathers during its first micro-batch, and reduces after its last.
        apart = layout.world_size // layout.pp
        sent = 2 * sizes_of(work, False, part).stream * work.itemsize
        blocking += 2 * len(stages) * _ring(hardware, sent, 2, apart) * INTERFERENCE
        data = exposed(gather, busy / 3) + reduce + replicate
    else:
        rounds = 1 if choice.reduces_once else count
        data = rounds * (ends + exposed(gather + reduce - ends, busy)) + exposed(replicate, busy * 2 / 3)
    bubble = (compute + blocking) * _idle_micro_batches(work, choice)
    return StepTime(count * compute + update, count * blocking + data, bubble)


def _idle_micro_batches(work: Workload, choice: Choice) -> float:
    """The pipeline's filling and draining, in the time of one micro-batch (arXiv:2104.04473)."""
    layout = choice.layout
    idle = (layout.pp - 1) / layout.stages_per_rank
    splits_backward = choice.recompute == "none" and not work.compiled and work.model.is_specialised
    is_zero_bubble = layout.pp_schedule in ("interleaved_zero_bubble", "zbv") and splits_backward
    return idle / 3 if is_zero_bubble else idle


@functools.lru_cache(1 << 14)
def _layer_time(work: Workload, layer: Layer, part: LayerSettings) -> tuple[float, float]:
    """A layer's seconds for one micro-batch: of compute, and of the collectives that it waits for."""
    arch, hardware, s, size = work.arch, work.hardware, sizes_of(work, layer.sparse, part), work.itemsize
    # How many extra forwards recomputation runs: of everything, and of the element-wise work.
    again, cheap_again = int(part.recompute == "full"), int(part.recompute != "none")
    seconds, back = 0.0, int(not work.forward_only)
    for weight in layer.weights:
        if weight.is_matrix:
            *stack, rows, columns = local_shape(arch, weight.shape, weight.cut, part.tp, part.ep)
            count = math.prod(stack)
            tokens = s.routed // arch.hidden_size if weight.cut == "ep" else s.tokens
            passes = 1 + back + weight.trained + again
            seconds += passes * weight.quantized * _streaming(hardware, count * rows * columns * (size + 2))
            in_float8 = bool(work.config.train.float8) and weight.cut not in ("ep", None)
            seconds += passes * _product(work, tokens, count, rows, columns, in_float8)
    attention = 4 * s.q * mean_keys(layer.window, work.config.data.seq_len)
    # Attention's backward costs 2.5 forwards.
    seconds += (1 + 2.5 * back + again) * attention / (_rate(hardware) * ATTENTION_EFFICIENCY)
    # Norms and residual sums, rotation, the gate, and sorting tokens for the experts.
    moved: float = 8 * s.stream + 2 * (s.q + s.kv) + 4 * s.gathered_kv + 3 * s.inner
    moved = moved * (1 if work.compiled else UNFUSED_TRAFFIC) + s.routed * (6 if part.ep == 1 else 10)
    seconds += (1 + 2 * back + cheap_again) * _streaming(hardware, moved * size)

    waiting = (2 if layer.sparse else 4) * _ring(hardware, s.whole * size, part.tp, 1)
    for weight in layer.weights:
        if weight.cut == "gathered" and weight.is_matrix and weight.shape[1] >= arch.head_dim:  # No adapter.
            waiting += _ring(hardware, s.tokens * weight.shape[0] * size, part.tp, 1)
    waiting += _ring(hardware, 2 * s.kv * part.cp * size, part.cp, part.tp)
    waiting *= 1 + back + again
    waiting += (1 + back + again) * 2 * _all_to_all(hardware, s.routed * size, part.ep)
    host = (1 + 2 * back + cheap_again) * LAUNCH_SECONDS[work.compiled] * (2 if layer.sparse else 1)
    return max(seconds, host - waiting), waiting


@functools.lru_cache(1 << 14)
def _head_time(work: Workload, part: LayerSettings) -> float:
    tokens = sizes_of(work, False, part).tokens
    rows = -(-work.arch.vocab_size // (part.tp if work.config.distributed.loss_parallel else 1))
    chunks = -(-tokens // work.loss_chunk)
    passes = 1 if work.forward_only else 2 + work.head.trained
    products = passes * _product(work, tokens, chunks, rows, work.arch.hidden_size, False)
    # The logits are widened, normalised, exponentiated and rounded: about 28 bytes each.
    return products + _streaming(work.hardware, 28 * tokens * rows)


def _product(work: Workload, tokens: int, count: int, rows: int, columns: int, in_float8: bool) -> float:
    """The seconds to multiply `tokens` rows, which are shared among `count` matrices."""
    rate = _rate(work.hardware) * (work.hardware.float8_speedup if in_float8 else 1)
    operands = (tokens * (rows + columns) + count * rows * columns) * work.itemsize
    # Scaling and rounding to float8 reads the operands twice more.
    return 2 * tokens * rows * columns / rate + _streaming(work.hardware, operands * (3 if in_float8 else 1))


def _rate(hardware: Hardware) -> float:
    return hardware.tflops * 1e12 * hardware.sustained


def _streaming(hardware: Hardware, size: float) -> float:
    return size / (hardware.memory_gb_per_s * 1e9 * MEMORY_EFFICIENCY)


def _link_rate(hardware: Hardware, neighbours: int) -> float:
    """Bytes a second within a node. Up to four devices have no switch, so a peer gets only its share."""
    direct = 1 < neighbours <= hardware.gpus_per_node <= 4
    share = (neighbours - 1) / (hardware.gpus_per_node - 1) if direct else 1
    return hardware.link_gb_per_s * 1e9 * LINK_EFFICIENCY * share


def _ring(hardware: Hardware, size: float, ranks: int, stride: int) -> float:
    """The seconds to all-gather or reduce-scatter `size` bytes among ranks that are `stride` apart."""
    if ranks == 1 or not size:
        return 0.0
    near = min(max(hardware.gpus_per_node // stride, 1), ranks)
    rate, nodes = _link_rate(hardware, near), -(-ranks // near)
    if nodes > 1:  # The group's ranks on a node each lend their port to one ring.
        network = near * hardware.network_gb_per_s * 1e9 * NETWORK_EFFICIENCY
        rate = min(rate, network) if near > 1 else network
    return size * (ranks - 1) / ranks / rate + (ranks - nodes) * LINK_DELAY + (nodes - 1) * NETWORK_DELAY


def _all_to_all(hardware: Hardware, size: float, ranks: int) -> float:
    """The seconds in which each of these neighbouring ranks deals out `size` bytes evenly."""
    near = min(hardware.gpus_per_node, ranks)
    inside = size * (near - 1) / ranks / _link_rate(hardware, near) + (near - 1) * LINK_DELAY
    outside = size * (ranks - near) / ranks / (hardware.network_gb_per_s * 1e9 * NETWORK_EFFICIENCY)
    return max(inside, outside + (ranks - near) * NETWORK_DELAY)
