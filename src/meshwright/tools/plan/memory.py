"""A rank's peak of tensor memory, as the largest of the few moments of a step at which it can occur."""

import functools
import math
from typing import NamedTuple

from meshwright.config import DistributedConfig
from meshwright.models.spec.parameters import local_shape
from meshwright.tools.plan.workload import (
    Choice,
    Layer,
    LayerSettings,
    StageContents,
    Unit,
    Workload,
    distinct_ranks,
    sizes_of,
    spread,
    stages_by_rank,
    units_of,
)


class Memory(NamedTuple):
    """A rank's peak in bytes, as parts that add up to it."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    """All else at the peak: activations, the loss's logits, and buffers for communication."""

    @property
    def total(self) -> float:
        return sum(self)


def fullest_rank(work: Workload, choice: Choice) -> tuple[int, Memory]:
    """The pipeline rank that needs most, and what it needs."""
    peaks = [
        (rank, _peak(work, choice, rank, stages))
        for stages, rank in distinct_ranks(work, choice.layout).items()
    ]
    return max(peaks, key=lambda peak: peak[1].total)


def _peak(work: Workload, choice: Choice, rank: int, stages: tuple[StageContents, ...]) -> Memory:
    layout, part, count, size = choice.layout, choice.layer_settings, choice.batches.count, work.itemsize
    first, last = any(stage.first for stage in stages), any(stage.last for stage in stages)
    layers = [kind for stage in stages for kind in stage.layers]
    blocks = [(unit, n) for layer, n in layers for unit in units_of(work, layer, part.tp, part.ep)]
    roots = [(units_of(work, work.tables(s.first, s.last), part.tp, part.ep)[0], 1) for s in stages]
    weights, gradients, state = _resident(work, choice, roots, blocks)
    frozen = [
        _frozen(other, choice.for_pass, rank, work.config.task.name == "distill") for other in work.copies
    ]
    weights += sum(held for held, _, _ in frozen)
    if work.keeps_initial:
        weights += sum(n * u.trained / spread(layout, u)[0] for u, n in roots + blocks) * work.main_itemsize

    # FSDP's buffers. A pipeline gathers and reduces outside its steady state.
    wrapped = [(unit, n) for unit, n in blocks if _is_wrapped(layout, unit) and layout.pp == 1]
    block = max((unit.size for unit, _ in wrapped), default=0) * size
    block_gradient = max((unit.trained for unit, _ in wrapped), default=0)
    root = roots[0][0].trained if _is_wrapped(layout, roots[0][0]) and layout.pp == 1 else 0
    reducing = block_gradient * work.reduce_itemsize
    # Replicas free their copies in each forward, and keep them after every backward but the last.
    lingers = choice.reshards and choice.reduces_once and count > 1
    lingering = sum(n * unit.size * size for unit, n in wrapped) if lingers else 0

    stream = sizes_of(work, False, part).stream * size
    table = units_of(work, (work.head,), part.tp, part.ep)[0]
    saved = [(n, *_activations(work, layer, part)) for layer, n in layers]
    one_layer = max((kept for _, kept, _ in saved), default=0)
    working = max((extra for _, _, extra in saved), default=0)
    micro_batch = sum(n * kept for n, kept, _ in saved) + (len(stages) - last) * stream
    head, loss = _loss(work, part, table) if last and not work.scores else (0, 0)
    # torch keeps a buffer for everything that a stage receives in a step, both ways.
    received = sum(2 - stage.first - stage.last for stage in stages) * count * stream
    flying = _in_flight(choice, rank)
    others = received + (flying - 1) * (micro_batch + (head if layout.pp_schedule == "gpipe" else 0))
    earlier = gradients if count > flying else 0  # Of micro-batches whose backward is done.
    if len(stages) > 1 and count == layout.pp > flying:
        # In a single round, only the top stage has gradients by now.
        top = [(u, n) for layer, n in stages[-1].layers for u in units_of(work, layer, part.tp, part.ep)]
        earlier = _resident(work, choice, roots[-1:], top)[1]
    in_fsdp = _is_wrapped(layout, table)
    head_gradient = lookup = 0
    if last and not work.scores and (in_fsdp or count == 1):
        head_gradient = table.trained * (size if in_fsdp else work.main_itemsize)
    if first and work.embedding.trained:
        lookup = table.size * size * (2 if work.arch.tied and last else 1)
    # Stochastic rounding works on one weight at a time in float32, and Muon on rounds of whole matrices.
    largest = max(unit.largest / spread(layout, unit)[0] for unit, _ in roots + blocks)
    rounding = largest * 26 if work.main_itemsize == 2 else 0
    orthogonalising = min(sum(u.for_muon for u, _ in blocks), 1 << 26) * 4 * size

    gathering = block if choice.reshards else 0
    at_top = earlier + head_gradient + 2 * gathering
    at_bottom = gradients + block_gradient * size + reducing + gathering + lingering
    at_bottom += head_gradient if in_fsdp else 0
    moments = {
        "the loss": others + micro_batch + loss + earlier + block,
        "backward through the top layer": others + micro_batch + working + at_top,
        "backward through the bottom layer": others + one_layer + working + at_bottom,
        "the embedding's gradient": others + stream + gradients + lookup + reducing + lingering,
        "the tables' reduction": received + gradients + root * (size + work.reduce_itemsize),
        "the update": received + gradients + rounding + orthogonalising,
    }
    moments["a frozen model's pass"] = received + max((running for _, running, _ in frozen), default=0)
    taught = sum(kept for _, _, kept in frozen)
    return Memory(weights, gradients, state, max(moments.values()) + taught - gradients)


def _frozen(work: Workload, choice: Choice, rank: int, teaches: bool) -> tuple[float, float, float]:
    """A frozen model's bytes: its shards, what it needs on top as it runs, and what the loss keeps of it."""
    layout, part, size = choice.layout, choice.layer_settings, work.itemsize
    stages = stages_by_rank(work, layout)[rank]
    layers = [kind for stage in stages for kind in stage.layers]
    blocks = [(unit, n) for layer, n in layers for unit in units_of(work, layer, part.tp, part.ep)]
    roots = [(units_of(work, work.tables(s.first, s.last), part.tp, part.ep)[0], 1) for s in stages]
    held = sum(n * unit.size * size / spread(layout, unit)[0] for unit, n in roots + blocks)
    running = _resident(work, choice, roots, blocks)[0] - held
    if choice.reshards:
        running += 2 * size * max((unit.size for unit, _ in blocks if _is_wrapped(layout, unit)), default=0)
    running += max((_activations(work, layer, part)[1] for layer, _ in layers), default=0)
    if not (teaches and any(stage.last for stage in stages)):
        return held, running, 0
    table = units_of(work, (work.head,), part.tp, part.ep)[0]
    return held, running, (table.size + choice.batches.count * sizes_of(work, False, part).whole) * size


def _is_wrapped(layout: DistributedConfig, unit: Unit) -> bool:
    return spread(layout, unit) != (1, 1)


def _resident(
    work: Workload, choice: Choice, roots: list[tuple[Unit, int]], blocks: list[tuple[Unit, int]]
) -> tuple[float, float, float]:
    """Weights, gradients and optimizer state that last through the step, gathered copies included."""
    layout, size, main = choice.layout, work.itemsize, work.main_itemsize
    weights = gradients = state = 0.0
    for units, stays_gathered in ((roots, True), (blocks, not choice.reshards)):
        for unit, n in units:
            shards, wrapped = spread(layout, unit)[0], _is_wrapped(layout, unit)
            # Without FSDP, forward reads a rounded copy of the main weights that is always there.
            stored = unit.trained * (main - size if wrapped or main == size else main) + unit.size * size
            offload = work.config.optimizer.offload
            stored = unit.size * size if offload else stored
            weights += n * (stored / shards + (unit.size * size if wrapped and stays_gathered else 0))
            whole = wrapped and choice.reduces_once and choice.batches.count > 1
            gradients += n * unit.trained * (work.reduce_itemsize if whole else main / shards)
            state += 0 if offload else n * (2 * unit.trained - unit.for_muon) * main / shards
    return weights, gradients, state


def _in_flight(choice: Choice, rank: int) -> float:
    """How many micro-batches have been through all of a rank's stages and wait for backward, at most."""
    layout, count = choice.layout, choice.batches.count
    if layout.pp == 1:
        return 1
    per_rank, after = layout.stages_per_rank, layout.pp - 1 - rank
    forwards = {
        "gpipe": count,
        "1f1b": after + 1,
        "interleaved_1f1b": (per_rank - 1) * layout.pp + 2 * after + 1,
        "interleaved_zero_bubble": per_rank * layout.pp,
        "zbv": 2 * layout.pp,
    }
    return min(forwards[layout.pp_schedule] / per_rank, count)


@functools.lru_cache(1 << 14)
def _activations(work: Workload, layer: Layer, part: LayerSettings) -> tuple[float, float]:
    """The bytes that a layer keeps for backward, and those that it needs on top while backward runs."""
    s, size = sizes_of(work, layer.sparse, part), work.itemsize
    _, *experts = units_of(work, layer, part.tp, part.ep)
    trained = [weight for weight in layer.weights if weight.trained and weight.cut != "ep"]
    trains_matrices, trains_norms = any(w.is_matrix for w in trained), any(not w.is_matrix for w in trained)
    kept_input = s.whole if trains_matrices else 0  # A product keeps its input only to train its weight.
    # A fused norm keeps its input. In bfloat16 on CPU it is plain operators, which keep float32 copies.
    norm = size if work.fused_norms or size == 4 else 8 if trains_norms else 4
    normalised = 2 * s.stream + (s.q + s.kv if work.arch.qk_norm else 0)
    everything = norm * normalised + size * (2 * s.q + 2 * (s.gathered_kv or s.kv) + kept_input)
    if not (work.model.is_specialised or work.compiled):  # The activation's output, and norms' steps.
        everything += size * s.inner + (4 * normalised if size == 4 else 0)
    products = size * (2 * s.q + 2 * s.kv + 2 * s.inner)
    if layer.sparse:
        router = s.tokens // part.tp * (work.arch.hidden_size * size + work.arch.experts * 4)
        everything += size * (3 * s.inner + 2 * s.routed if experts[0].trained else 2 * s.inner + s.routed)
        everything += router
        products += size * (s.whole + 3 * s.routed + 3 * s.stream)  # Its parts are recomputed one by one.
    else:
        everything += size * ((3 if trains_matrices else 2) * s.inner + kept_input)
        products += size * 2 * s.whole
    if part.tp > 1:  # The results of collectives are kept too.
        gathered = s.whole if work.splits_tokens else 0
        products += size * (gathered + s.stream) * (1 if layer.sparse else 2)
    if part.cp > 1:
        products += size * (2 * s.kv * part.cp + s.stream)
    backward: float = size * (2 * s.stream + max(2 * s.inner, 2 * s.routed, 2 * s.whole))
    shapes = [local_shape(work.arch, w.shape, w.cut, part.tp, part.ep) for w in layer.weights if w.quantized]
    backward += (size + 0.5625) * max(map(math.prod, shapes), default=0)  # One weight is unpacked at a time.
    if part.recompute == "none":
        return everything, backward
    if part.recompute == "full":
        return size * s.stream, everything + backward
    return size * s.stream + products, max(everything - products, 0) + backward


def _loss(work: Workload, part: LayerSettings, table: Unit) -> tuple[float, float]:
    """What the output layer and the loss keep for backward, and the most that they hold at once."""
    s, size = sizes_of(work, False, part), work.itemsize
    ways = 1 if work.config.distributed.loss_parallel else part.tp
    weight, trained = table.size * ways, table.trained * ways
    has_new_rows = bool(work.config.trained_tokens or (work.config.lora and work.config.data.add_tokens))
    copy = weight if has_new_rows and not trained else 0  # Training some rows takes the gradient of them all.
    trained = trained or copy
    norm = s.stream * (size if work.fused_norms or size == 4 else 8)
    chunk = min(s.tokens, work.loss_chunk) * weight // work.arch.hidden_size
    logits = chunk * (size if size == 4 or work.compiled else 6)  # Uncompiled, they are in float32 too.
    # The weight's gradient is summed in float32 as the chunks go by. A CPU makes a rounded part first.
    summing = trained * (4 if size == 4 or work.fused_norms else 6)
    fullest = max(logits + summing, trained * (4 + size))
    kept = norm + (s.whole + trained) * size
    return kept, norm + (3 * s.whole + (weight if ways > 1 else 0) + copy) * size + fullest
