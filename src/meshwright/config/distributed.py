"""The `[distributed]` section and the arithmetic of the mesh."""

import math
from typing import Annotated, Literal

from pydantic import AliasChoices, Field, ValidationInfo, field_validator

from meshwright.config.section import Count, Int, Number, Positive, Section
from meshwright.errors import InputError

AUTO = -1
MAX_RANKS = 2**20
_AXES = ("pp", "dp_replicate", "dp_shard", "cp", "tp")
DType = Literal["float32", "bfloat16"]
PipelineSchedule = Literal["gpipe", "1f1b", "interleaved_1f1b", "interleaved_zero_bubble", "zbv"]


def divisors(number: int) -> list[int]:
    low = [d for d in range(1, int(number**0.5) + 1) if number % d == 0]
    return sorted({*low, *(number // d for d in low)})


def either(values: list[int]) -> str:
    """Write `[1, 3, 9]` as "1, 3 or 9"."""
    *rest, last = map(str, values)
    return f"{', '.join(rest)} or {last}" if rest else last


class DistributedConfig(Section):
    """How the job is spread: world size = pp × dp_replicate × dp_shard × cp × tp."""

    dp_shard: Int = AUTO
    """Ranks that shard the weights (FSDP). -1 takes the ranks that are left."""
    dp_replicate: Int = 1
    """Copies of the sharded weights (HSDP). -1 takes the ranks that are left, if `dp_shard` is given."""
    tp: Int = 1
    """Tensor-parallel ranks. Must divide the attention heads."""
    pp: Int = 1
    """Pipeline ranks."""
    cp: Int = 1
    """Context-parallel ranks, which share the tokens of each sequence."""
    ep: Int = 1
    """Expert-parallel ranks, regrouped from dp_shard × cp × tp."""
    edp_shard: Int = AUTO
    """Ranks that shard each expert. -1 takes dp_shard × cp × tp / ep; a smaller value replicates."""
    sequence_parallel: bool = True
    """Under `tp`, split the tokens between the matrix products of the built-in decoder."""
    loss_parallel: bool = True
    """Under `tp`, compute the loss on each rank's share of the vocabulary. Off: gather the logits."""
    pp_schedule: PipelineSchedule = "1f1b"
    """The order in which stages run micro-batches."""
    pp_stages_per_rank: Positive | None = None
    """Stages on each pipeline rank. Default: 1 for `gpipe` and `1f1b`, otherwise 2."""
    pp_split: tuple[Count, ...] | None = None
    """Layers in each stage, first to last. Default: balanced by cost."""
    reshard_after_forward: bool | None = None
    """Free gathered weights after each block. Off: gather and reduce once a step, in more memory.
    Default: on, but for a pipeline, which keeps its stages gathered."""
    param_dtype: DType | Literal["auto"] = "auto"
    """The dtype of forward and backward. `auto`: bfloat16 on accelerators, float32 on CPU."""
    reduce_dtype: DType = "float32"
    """The dtype in which gradients are summed over ranks."""
    timeout_sec: Annotated[Number, Field(gt=0, le=1e7)] = Field(
        1800, validation_alias=AliasChoices("timeout_sec", "nccl_timeout_sec")
    )
    """How long a rank waits for the others, on every group. `nccl_timeout_sec` is accepted too."""
    device: str = Field("auto", pattern=r"^[a-z]+$")
    """A device type such as `cpu` or `cuda`. `auto`: this machine's accelerator, or else the CPU."""
    backend: str = "auto"
    """`auto` follows the device; or torch's own spelling, such as `cpu:gloo,cuda:nccl`."""

    @field_validator("dp_shard", "dp_replicate", "edp_shard", "tp", "pp", "cp", "ep")
    @classmethod
    def _check_degree(cls, value: int, info: ValidationInfo) -> int:
        automatic = info.field_name in ("dp_shard", "dp_replicate", "edp_shard")
        if 1 <= value <= MAX_RANKS or (automatic and value == AUTO):
            return value
        hint = ", or -1 for the ranks that are left" if automatic else ""
        raise ValueError(f"a degree is from 1 to {MAX_RANKS:,}{hint}")

    @property
    def dp(self) -> int:
        """Ranks that read different sequences. Call `resolve` first."""
        return self.dp_replicate * self.dp_shard

    @property
    def world_size(self) -> int:
        """The number of ranks. Call `resolve` first."""
        return self.pp * self.dp * self.cp * self.tp

    @property
    def stages_per_rank(self) -> int:
        if self.pp == 1:
            return 1
        if self.pp_stages_per_rank:
            return self.pp_stages_per_rank
        if self.pp_schedule in ("gpipe", "1f1b"):
            return 1
        return max(len(self.pp_split) // self.pp, 1) if self.pp_split else 2

    @property
    def stage_count(self) -> int:
        return self.pp * self.stages_per_rank

    def rank_of_stage(self, stage: int) -> int:
        """The pipeline rank that runs a stage. Ranks take turns, and under `zbv` go up and then down."""
        if self.pp_schedule == "zbv" and stage >= self.pp:
            return 2 * self.pp - 1 - stage
        return stage % self.pp

    def for_other_model(self, uses_ep: bool = True) -> "DistributedConfig":
        """The same stages without `pp_split`, which counts one model's layers. A dense model ignores `ep`."""
        changes = {
            "pp_split": None,
            "pp_stages_per_rank": self.stages_per_rank,
            "ep": self.ep if uses_ep else 1,
        }
        return self.model_copy(update=changes)

    def describe(self) -> str:
        degrees = {name: getattr(self, name) for name in _AXES}
        text = " × ".join(f"{name} {size}" for name, size in degrees.items() if size != 1) or "one process"
        if self.ep > 1:
            text += f", ep {self.ep}"
        return f"{text}, {self.pp_schedule}" if self.pp > 1 else text

    def resolve(self, world_size: int) -> "DistributedConfig":
        """A copy with concrete degrees for `world_size` ranks, or an `InputError` that says what fits."""
        if world_size < 1:
            raise InputError(f"A job needs at least one rank, not {world_size}.")
        layout = self.model_copy(update=self._resolve_data_degrees(world_size))
        layout._check_pipeline()
        return layout.model_copy(update={"edp_shard": layout._resolve_expert_shard()})

    def _resolve_data_degrees(self, world_size: int) -> dict[str, int]:
        if self.dp_shard == self.dp_replicate == AUTO:
            raise InputError("distributed.dp_shard and dp_replicate are both -1; give one of them a number.")
        degrees = {name: getattr(self, name) for name in _AXES}
        automatic = next((name for name, size in degrees.items() if size == AUTO), None)
        product = math.prod(abs(size) for size in degrees.values())
        if automatic and world_size % product == 0:
            return {automatic: world_size // product}
        if product == world_size:
            return {}
        given = " × ".join(f"{name}={size}" for name, size in degrees.items() if size > 1) or "dp_shard=1"
        if automatic:
            raise InputError(
                f"distributed: {given} does not divide the world size {world_size}; use a multiple of "
                f"{product} ranks, or degrees whose product is {either(divisors(world_size))}."
            )
        if product * self.ep == world_size:
            fix = f"ep takes no ranks of its own: set distributed.dp_shard={self.dp_shard * self.ep}"
        elif world_size % (rest := product // self.dp_shard) == 0:
            fix = f"start {product} ranks, or set distributed.dp_shard={world_size // rest} (or -1)"
        else:
            fix = f"start {product} ranks, or use degrees whose product is {world_size}"
        raise InputError(f"distributed: {given} makes {product}, but the world size is {world_size}; {fix}.")

    def _resolve_expert_shard(self) -> int:
        ranks = self.dp_shard * self.cp * self.tp
        if ranks % self.ep:
            raise InputError(
                f"distributed.ep={self.ep} does not divide dp_shard × cp × tp = {ranks}, the ranks that it "
                f"regroups; use {either(divisors(ranks))}, or more ranks."
            )
        left = ranks // self.ep
        if self.edp_shard != AUTO and left % self.edp_shard:
            raise InputError(
                f"distributed.edp_shard={self.edp_shard} does not divide dp_shard × cp × tp / ep = {left}; "
                f"use {either(divisors(left))}."
            )
        return left if self.edp_shard == AUTO else self.edp_shard

    def _check_pipeline(self) -> None:
        if self.pp == 1:
            return
        needed = {"gpipe": 1, "1f1b": 1, "zbv": 2}.get(self.pp_schedule, self.stages_per_rank)
        if self.stages_per_rank != needed:
            raise InputError(
                f"distributed.pp_schedule={self.pp_schedule!r} runs {needed} stage(s) a rank, not "
                f"{self.stages_per_rank}; use {needed}, or an interleaved schedule."
            )
        if self.pp_split is not None and len(self.pp_split) != self.stage_count:
            raise InputError(
                f"distributed.pp_split={list(self.pp_split)} has {len(self.pp_split)} entries, but "
                f"pp={self.pp} with {self.pp_schedule} has {self.stage_count} stages; give one for each."
            )
        if self.reshard_after_forward:
            raise InputError(
                "distributed.reshard_after_forward=true cannot be honoured under a pipeline, which keeps "
                "each stage's weights gathered through the step; leave it out."
            )
