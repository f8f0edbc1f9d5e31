"""A job as the estimates see it: the model's weights, and what one rank holds of them and of a batch."""

import functools
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from meshwright.config import Config, DistributedConfig
from meshwright.config.batches import BatchPlan
from meshwright.config.hardware import Hardware
from meshwright.config.lora import ALL_LINEAR
from meshwright.config.patterns import check_matched, matches
from meshwright.models.spec.architecture import Sizes, Unsupported
from meshwright.models.spec.layout import split_layers
from meshwright.models.spec.outline import Outline
from meshwright.models.spec.parameters import Cut, Parameter, local_shape
from meshwright.tools.outline import job_outline


class Weight(NamedTuple):
    """A `Parameter` without its name, so that layers can be alike."""

    shape: tuple[int, ...]
    cut: Cut
    trained: bool
    for_muon: bool
    quantized: bool = False

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) > 1


@dataclass(frozen=True, eq=False)
class Layer:
    """One kind of layer. Equal layers share an instance, so that each kind is estimated once."""

    weights: tuple[Weight, ...]
    sparse: bool
    window: int | None


class StageContents(NamedTuple):
    layers: tuple[tuple[Layer, int], ...]
    """Each kind of layer in the stage, and how many of it there are."""
    first: bool
    last: bool


@dataclass(frozen=True, eq=False)
class Workload:
    config: Config
    hardware: Hardware
    model: Outline
    layers: tuple[Layer, ...]
    embedding: Weight
    head: Weight
    others: tuple[Weight, ...]
    """The matrices outside the layers and those two, which every stage holds."""
    itemsize: int
    """Bytes of a number in forward and backward."""
    compiled: bool
    fused_norms: bool
    loss_chunk: int
    flops_per_token: float
    """As the trainer counts them for MFU: without recomputation."""
    sequences: int = 1
    """How many sequences a row of the batch is."""
    scores: bool = False
    """Whether a score replaces the output layer."""
    forward_only: bool = False
    passes: tuple["Workload", ...] = ()
    """The model of each pass that the task runs without gradients."""
    copies: tuple["Workload", ...] = ()
    """Those of them that have weights of their own."""
    keeps_initial: bool = False
    """Whether the first values of the trained weights are kept, as the reference under LoRA."""

    def check(self, layout: DistributedConfig) -> None:
        """Raise an `InputError` for a layout that one of the job's models does not take."""
        is_for_others = not self.arch.experts and any(other.arch.experts for other in self.copies)
        self.model.check(layout.model_copy(update={"ep": 1}) if is_for_others else layout)
        for other in self.copies:
            other.model.check(layout.for_other_model(bool(other.arch.experts)))

    @property
    def arch(self) -> Sizes:
        return self.model.sizes

    @property
    def splits_tokens(self) -> bool:
        """Whether tp runs with sequence parallel."""
        return self.config.distributed.sequence_parallel and self.model.is_specialised

    @property
    def main_itemsize(self) -> int:
        """Bytes of a number in the trained weights, their gradients and the optimizer's state."""
        return 4 if self.config.optimizer.fp32_main_params else self.itemsize

    @property
    def reduce_itemsize(self) -> int:
        return 4 if self.config.distributed.reduce_dtype == "float32" else 2

    def tables(self, first: bool, last: bool) -> tuple[Weight, ...]:
        """The embedding and the output layer, as far as a stage has them, and the `others`."""
        last = last and not self.scores
        if first and last and not self.arch.tied:
            return self.embedding, self.head, *self.others
        return ((self.embedding,) if first else (self.head,) if last else ()) + self.others


class LayerSettings(NamedTuple):
    """The settings that decide a layer's work on one rank for one micro-batch."""

    rows: int
    tp: int
    cp: int
    ep: int
    recompute: str


class Choice(NamedTuple):
    """One way to run the job."""

    layout: DistributedConfig
    batches: BatchPlan
    micro_batch_size: int
    recompute: str

    @property
    def layer_settings(self) -> LayerSettings:
        layout = self.layout
        return LayerSettings(self.batches.rows, layout.tp, layout.cp, layout.ep, self.recompute)

    @property
    def for_pass(self) -> "Choice":
        return self._replace(layout=self.layout.for_other_model(), recompute="none")

    @property
    def reshards(self) -> bool:
        return self.layout.pp == 1 and self.layout.reshard_after_forward is not False

    @property
    def reduces_once(self) -> bool:
        """Whether gradients stay whole until the step's last micro-batch."""
        return not self.reshards or self.layout.dp_shard * self.layout.cp == 1


class ActivationSizes(NamedTuple):
    """How many elements each kind of activation of a layer has, on one rank."""

    tokens: int
    stream: int
    """The residual stream, which sequence parallel splits."""
    whole: int
    """The input of a split layer."""
    q: int
    kv: int
    """Keys or values, as projected."""
    gathered_kv: int
    """Keys or values that attention reads under cp; else 0."""
    inner: int
    """The hidden activations of the feed-forward layer."""
    routed: int
    """The copies of tokens that go to experts."""


@functools.lru_cache(1 << 14)
def sizes_of(work: Workload, sparse: bool, part: LayerSettings) -> ActivationSizes:
    arch, tp, length = work.arch, part.tp, part.rows * work.sequences * work.config.data.seq_len
    tokens = -(-length // (part.cp * 16 * tp)) * 16 * tp
    ways = tp if work.model.splits_heads and arch.heads % tp == 0 else 1
    kv_heads = arch.kv_heads if arch.kv_heads % ways else arch.kv_heads // ways
    read_heads = kv_heads if not arch.kv_heads % ways else arch.heads // ways if ways % arch.kv_heads else 1
    dense = tokens * arch.intermediate_size // (tp if work.model.splits_feed_forward else 1)
    copies = tokens // tp * arch.top_k if sparse else 0
    return ActivationSizes(
        tokens,
        stream=tokens * arch.hidden_size // (tp if work.splits_tokens else 1),
        whole=tokens * arch.hidden_size,
        q=tokens * arch.heads // ways * arch.head_dim,
        kv=tokens * kv_heads * arch.head_dim,
        # A rank's two pieces of a document read the keys up to their ends: a little over one document.
        gathered_kv=(length + tokens // 2) * read_heads * arch.head_dim if part.cp > 1 else 0,
        inner=copies * arch.expert_size if sparse else dense,
        routed=copies * arch.hidden_size,
    )


class Unit(NamedTuple):
    """The weights that FSDP gathers and reduces at once, counted in elements."""

    size: int
    trained: int
    for_muon: int
    largest: int
    experts: bool


@functools.lru_cache(1 << 12)
def units_of(work: Workload, owner: Layer | tuple[Weight, ...], tp: int, ep: int) -> tuple[Unit, ...]:
    """The FSDP units of a layer, or of the embedding and output layer: the dense one, then any experts'."""
    units = []
    for experts in (False, True):
        weights = [
            w for w in (owner.weights if isinstance(owner, Layer) else owner) if (w.cut == "ep") == experts
        ]
        sizes = [math.prod(local_shape(work.arch, w.shape, w.cut, tp, ep)) for w in weights]
        trained = [size if weight.trained else 0 for size, weight in zip(sizes, weights, strict=True)]
        for_muon = sum(size for size, weight in zip(trained, weights, strict=True) if weight.for_muon)
        if weights or not experts:
            # A quantised weight counts as the elements that would take as many bytes.
            held = [
                s * 9 // (16 * work.itemsize) if w.quantized else s
                for s, w in zip(sizes, weights, strict=True)
            ]
            units.append(Unit(sum(held), sum(trained), for_muon, max(trained, default=0), experts))
    return tuple(units)


def spread(layout: DistributedConfig, unit: Unit) -> tuple[int, int]:
    """Over how many ranks a unit is sharded, and how many copies of the shards there are."""
    if unit.experts:
        return layout.edp_shard, layout.dp * layout.cp * layout.tp // (layout.ep * layout.edp_shard)
    return layout.dp_shard * layout.cp, layout.dp_replicate


def distinct_ranks(work: Workload, layout: DistributedConfig) -> dict[tuple[StageContents, ...], int]:
    """Each set of stages that a pipeline rank holds, and the earliest rank that holds such a set."""
    by_rank = stages_by_rank(work, layout)
    return {stages: by_rank.index(stages) for stages in by_rank}


def stages_by_rank(work: Workload, layout: DistributedConfig) -> list[tuple[StageContents, ...]]:
    split = layout.pp_split if layout.pp > 1 else None
    return _stages_by_rank(work, layout.pp, layout.pp_schedule, layout.stages_per_rank, split)


@functools.lru_cache(256)
def _stages_by_rank(
    work: Workload, pp: int, schedule: Any, per_rank: int, split: Any
) -> list[tuple[StageContents, ...]]:
    layout = DistributedConfig(pp=pp, pp_schedule=schedule, pp_stages_per_rank=per_rank, pp_split=split)
    by_rank: list[tuple[StageContents, ...]] = [()] * pp
    for index, cut in enumerate(split_layers(work.model.layer_flops, layout, work.model.head_flops)):
        layers = tuple(Counter(work.layers[cut.start : cut.stop]).items())
        stage = StageContents(layers, first=index == 0, last=index == layout.stage_count - 1)
        by_rank[layout.rank_of_stage(index)] += (stage,)
    return by_rank


def read_workload(config: Config, hardware: Hardware) -> Workload:
    config = config.replace(train={"global_batch_size": max(size for _, size in config.train.batch_sizes())})
    work = _model_workload(config, hardware)
    if config.task.name == "language" and config.code.task is None:
        return work
    from meshwright.job.companions import job_of  # A task needs torch.
    from meshwright.job.resolve import task_of

    task, alone = task_of(config), {}
    work = replace(work, sequences=2 if task.traits.rows == "pairs" else 1, scores=task.traits.scores)
    models = [run.model for run in task.forward_passes().values()]
    for model in set(models):
        job = config if model is None or model.source is None else job_of(model, config)
        frozen = job.replace(model={"freeze": ["*"]}).model_copy(update={"distributed": config.distributed})
        scores = task.traits.scores and job is config
        alone[model] = replace(
            _model_workload(frozen, hardware), sequences=work.sequences, scores=scores, forward_only=True
        )
    passes = tuple(alone[model] for model in models)
    return replace(
        work,
        passes=passes,
        copies=tuple(alone[model] for model in alone if model and (model.source or not config.lora)),
        keeps_initial=bool(config.lora) and any(model and model.source is None for model in models),
        flops_per_token=work.flops_per_token
        + sum(sum(w.model.layer_flops, w.model.head_flops) / 3 for w in passes),
    )


def _model_workload(config: Config, hardware: Hardware) -> Workload:
    model, lora, optimizer = job_outline(config), config.lora, config.optimizer
    if not model.layers:
        raise Unsupported(f"the layers of {model.name} are not known")
    arch, names = model.sizes, [parameter.name for parameter in model.parameters]
    check_matched("model.freeze", config.model.freeze, names)
    if lora is not None:
        check_matched("lora.also_train", lora.also_train, names)
        stacks = [name.replace(".adapters.", ".") for name in names]
        check_matched("lora.targets", set(lora.patterns) - {ALL_LINEAR}, [*names, *stacks])

    def weight(found: Parameter) -> Weight:
        def among(patterns: list[str]) -> bool:
            return any(matches(found.name, pattern) for pattern in patterns)

        is_chosen = lora is None or ".lora_" in found.name or among(lora.also_train)
        for_muon = optimizer.name == "muon" and len(found.shape) > 1 and not among(optimizer.muon_except)
        is_projection = len(found.shape) > 1 and found.cut is not None and found not in model.tables
        quantized = bool(config.model.quantize) and is_projection and not is_chosen
        return Weight(
            found.shape, found.cut, is_chosen and not among(config.model.freeze), for_muon, quantized
        )

    kinds = functools.cache(Layer)
    layers = tuple(
        kinds(tuple(map(weight, model.layers[index])), index in arch.sparse_layers, window)
        for index, window in enumerate(arch.windows)
    )
    ends = tuple(map(weight, model.tables))
    dtype, on_device = config.distributed.param_dtype, hardware.accelerator
    compiled = on_device if config.train.compile == "auto" else config.train.compile
    return Workload(
        config,
        hardware,
        model,
        layers,
        embedding=ends[0],
        head=ends[-1],
        others=tuple(weight(found) for found in model.others if len(found.shape) > 1),
        itemsize=2 if dtype == "bfloat16" or (dtype == "auto" and on_device) else 4,
        compiled=compiled,
        fused_norms=compiled or (on_device and model.is_specialised),
        loss_chunk=4096 if on_device else 512,
        flops_per_token=(sum(model.layer_flops) + model.head_flops) * (2 / 3 if lora else 1),
    )
