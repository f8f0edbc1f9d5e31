"""The typed job: `Config`, and each section that has no file of its own."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from meshwright.config.checkpoint import CheckpointConfig
from meshwright.config.data import DataConfig
from meshwright.config.distributed import DistributedConfig
from meshwright.config.explain import validate
from meshwright.config.export import ExportConfig
from meshwright.config.log import LogConfig, ProfileConfig
from meshwright.config.lora import LoraConfig, Pattern
from meshwright.config.paths import TAKES_URLS, check_url, is_url
from meshwright.config.samples import SamplesConfig
from meshwright.config.section import Count, Fraction, NonNegative, Number, Section, fill_defaults
from meshwright.config.slurm import SlurmConfig
from meshwright.config.task import RATES, TaskConfig
from meshwright.config.train import TrainConfig

Reference = Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]
Beta = Annotated[Number, Field(ge=0, lt=1)]
_LOCAL_PATHS = (
    *("run.dir", "model.source", "model.files", "data.tokenizer", "data.chat_template", "data.cache_dir"),
    *("task.reference", "task.teacher", "lora.init_from", "samples.file", "profile.dir", "code.path"),
)
_WORDS = {"null": None, "yes": True, "on": True, "no": False, "off": False}


class RunConfig(Section):
    """Where the run lives."""

    dir: str = Field("runs/default", min_length=1)
    """The run's folder. The same command resumes from it. A job file defaults to `runs/<its name>`."""


class ModelConfig(Section):
    """What to train."""

    source: str | None = Field(None, min_length=1)
    """A Hub id or a folder of safetensors. Leave it out to start from scratch."""
    revision: str | None = None
    """A branch, tag or commit of a Hub source. The run records the commit and keeps to it."""
    files: str | None = Field(None, min_length=1)
    """A folder whose `config.json` replaces the source's, such as the `source_files` that a run keeps."""
    config: dict[str, Any] = {}
    """The keys of `config.json`: the whole architecture, or changes to the source's."""
    implementation: Literal["auto", "builtin", "transformers"] = "auto"
    """`auto` takes the built-in decoder where it computes the same function, and Transformers otherwise."""
    new_tokens: tuple[Count, Count] | None = None
    """The first id that the source does not know, and the id after the last. Default: from the tokenizers."""
    quantize: Literal["nf4"] | None = None
    """Under LoRA, keep the frozen projections and experts in four bits. Needs the `quantize` extra."""
    freeze: list[Pattern] = []
    """Name patterns of weights that are not trained."""
    save_frozen: bool | None = None
    """Whether checkpoints hold frozen weights. Default: yes, but not under LoRA on a `[model]`."""
    balancing: Literal["aux_loss", "bias", "none"] = "aux_loss"
    """How experts are kept evenly loaded. The loss's weight is `router_aux_loss_coef` in `config`."""
    balancing_bias_rate: NonNegative = 1e-3
    """How far a balancing bias moves each step."""
    check: bool = True
    """Before the first step, check a narrow copy of a Transformers model in the job's layout."""

    @field_validator("config")
    @classmethod
    def _read_words(cls, value: Any) -> Any:
        """TOML has no null, so "null" stands for it. A model would take the text "no" as true."""
        if isinstance(value, dict):
            return {key: item if key == "id2label" else cls._read_words(item) for key, item in value.items()}
        return _WORDS.get(value.lower(), value) if isinstance(value, str) else value


class ParameterGroup(Section):
    """Weights that have a learning rate or weight decay of their own."""

    match: Pattern
    """A name pattern. A weight belongs to the first group that matches it."""
    lr: NonNegative | None = None
    """The peak learning rate of these weights."""
    weight_decay: NonNegative | None = None
    """The weight decay of these weights, also if they are norms or biases."""


class OptimizerConfig(Section):
    """The update rule."""

    name: Literal["adamw", "muon"] = "adamw"
    """`muon` orthogonalises the updates of the hidden matrices, and leaves the other weights to AdamW."""
    lr: NonNegative = 3e-4
    """The peak learning rate. The default is 1e-6 for `dpo` and `kto`, and 1e-4 for `reward`."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """Decay rates of Adam's two moments."""
    eps: Annotated[Number, Field(gt=0)] = 1e-8
    """Added to Adam's denominator."""
    weight_decay: NonNegative = 0.1
    """Decoupled decay, not applied to norms and biases."""
    fp32_main_params: bool = True
    """Keep float32 weights for the update when computing in bfloat16. Off: round updates stochastically."""
    offload: bool = False
    """Keep the optimizer's state and the float32 weights on the host, and update them there."""
    groups: list[ParameterGroup] = []
    """Weights with a rate or decay of their own."""
    muon_momentum: Beta = 0.95
    """Muon's momentum."""
    muon_except: list[Pattern] = ["*embed*", "wte", "wpe", "*head", "classifier", "mlp.gate"]
    """Name patterns of matrices that AdamW updates under `muon`: embeddings, output layers and routers."""

    @model_validator(mode="after")
    def _muon_settings(self) -> Self:
        changed = self.model_dump(include={"muon_momentum", "muon_except"}, exclude_defaults=True)
        if self.name != "muon" and changed:
            raise ValueError(f"{' and '.join(changed)} would have no effect; set name to muon")
        if self.name == "muon" and not self.fp32_main_params:
            raise ValueError("muon does not round stochastically; set fp32_main_params to true")
        if self.offload and (self.name == "muon" or not self.fp32_main_params):
            raise ValueError("offload is for adamw with fp32_main_params")
        return self


class ScheduleConfig(Section):
    """The learning rate over the run."""

    name: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    """What follows the warm-up. `wsd` holds the peak and then decays linearly."""
    warmup_steps: Count | None = None
    """Steps of linear warm-up. Default: a tenth of the run, and at most 100."""
    min_lr_ratio: Fraction = 0.1
    """Where the decay ends, as a share of the peak."""
    decay_ratio: Annotated[Number, Field(gt=0, le=1)] = 0.2
    """The share of the run in which `wsd` decays."""

    @model_validator(mode="after")
    def _decay_is_used(self) -> Self:
        if self.name != "wsd" and self.model_dump(include={"decay_ratio"}, exclude_defaults=True):
            raise ValueError(f"decay_ratio would have no effect on {self.name}; it is for wsd")
        return self

    def warmup(self, total_steps: int) -> int:
        return min(total_steps // 10, 100) if self.warmup_steps is None else self.warmup_steps

    def decay_start(self, total_steps: int) -> int:
        """The last step before the decay."""
        stable = total_steps - max(round(total_steps * self.decay_ratio), 1) if self.name == "wsd" else 0
        return max(stable, self.warmup(total_steps))


class CodeConfig(Section):
    """Your objects, as `module:name`. Classes and functions are called, with `config` if they ask."""

    model: Reference | None = None
    """An `nn.Module` or a `ModelProvider`."""
    task: Reference | None = None
    """A `Task`."""
    data: Reference | None = None
    """A `Data`, or a torch dataset."""
    optimizer: Reference | None = None
    """A function from parameter groups to an optimizer. It is called for each stage."""
    schedule: Reference | None = None
    """A function from an optimizer and the total steps to a torch scheduler."""
    callbacks: list[Reference] = []
    """Your `Callback` objects."""
    trackers: list[Reference] = []
    """Your `Tracker` objects."""
    path: str = "."
    """Where modules are looked for first. In a job file, the file's own folder by default."""


class Config(Section):
    """A whole job."""

    run: RunConfig = Field(default_factory=RunConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    task: TaskConfig = Field(default_factory=TaskConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = Field(default_factory=ScheduleConfig)
    distributed: DistributedConfig = Field(default_factory=DistributedConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    log: LogConfig = Field(default_factory=LogConfig)
    profile: ProfileConfig = Field(default_factory=ProfileConfig)
    code: CodeConfig = Field(default_factory=CodeConfig)
    lora: LoraConfig | None = None
    samples: SamplesConfig | None = None
    export: ExportConfig = Field(default_factory=ExportConfig)
    slurm: SlurmConfig = Field(default_factory=SlurmConfig)

    @model_validator(mode="after")
    def _follows_the_task(self) -> Self:
        if "lr" not in self.optimizer.model_fields_set:
            optimizer = self.optimizer.model_copy()
            fill_defaults(optimizer, {"lr": RATES.get(self.task.name, OptimizerConfig().lr)})
            fill_defaults(self, {"optimizer": optimizer})
        if "pack" not in self.data.model_fields_set:
            data = self.data.model_copy()
            fill_defaults(data, {"pack": self.task.name in ("language", "distill")})
            fill_defaults(self, {"data": data})
        if self.task.name == "kto" and any(size == 1 for _, size in self.train.batch_sizes()):
            raise ValueError("kto compares rows of a batch, so train.global_batch_size must be 2 or more")
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        model, lora = self.model, self.lora
        conflicts = {
            "model.quantize needs a [lora] section, since quantised weights are frozen": model.quantize
            and not lora,
            "model.quantize and train.float8 cannot be combined": model.quantize and self.train.float8,
            "model.save_frozen cannot save quantised weights": model.quantize and model.save_frozen,
            "model.new_tokens must be a first id above 0 and a later one": model.new_tokens
            and not 0 < model.new_tokens[0] < model.new_tokens[1],
            "train.rollback needs checkpoint.keep of 2 or more, and regular saves": self.train.rollback
            and (self.checkpoint.keep < 2 or not (self.checkpoint.every or self.checkpoint.every_minutes)),
            "lora.init_from and checkpoint.branch_from each give the first weights; give one": lora
            and lora.init_from
            and self.checkpoint.branch_from
            and self.checkpoint.branch_mode != "continue",
        }
        for message in filter(conflicts.get, conflicts):
            raise ValueError(message)
        return self

    @model_validator(mode="after")
    def _urls_can_be_used(self) -> Self:
        data = [*self.data.train_sources(), *self.data.eval_sources().values()]
        places = [self.checkpoint.dir, self.checkpoint.branch_from, self.export.dir, *(s.path for s in data)]
        for url in filter(is_url, places):
            check_url(str(url), "A URL of the job")
        for place in (self.checkpoint.dir, self.export.dir if is_url(self.export.dir) else None):
            if place and set(place) & set("*?["):  # fsspec would remove whatever matches.
                raise ValueError("checkpoint.dir, and a URL as export.dir, may not hold *, ? or [")
        for key in _LOCAL_PATHS:
            section, name = key.split(".")
            if is_url(getattr(getattr(self, section), name, None)):
                raise ValueError(f"{key} is a URL. {TAKES_URLS}")
        return self

    @property
    def trained_tokens(self) -> list[int]:
        """Under LoRA, the ids whose rows are trained."""
        return sorted({*self.lora.train_tokens, *range(*self.model.new_tokens or (0,))}) if self.lora else []

    def replace(self, **sections: dict[str, Any]) -> "Config":
        """A validated copy with some keys changed: `config.replace(train={"steps": 10})`."""
        values = self.model_dump(exclude_unset=True)
        for name, changes in sections.items():
            values[name] = {**(values.get(name) or {}), **changes}
        return validate(Config, values)
