"""From a job as written to one that can run: the model chosen, the data prepared, every default concrete.

None of this needs ranks, so a launcher does it first and refuses a bad job before any rank starts.
"""

import logging
import math
from dataclasses import dataclass, field, replace
from typing import Any

from meshwright.config import Config, DataConfig, DistributedConfig
from meshwright.config.paths import absolute
from meshwright.data.batches.datasets import Data, Datasets, check_samples, from_corpus, from_user
from meshwright.data.corpus.corpus import Corpus, open_corpus
from meshwright.data.tokenizers.base import Tokenizer
from meshwright.data.tokenizers.load import load_tokenizer
from meshwright.errors import InputError
from meshwright.job.adapter import with_targets
from meshwright.job.code import Code, load_code
from meshwright.job.companions import Companion, frozen_sources, naming, open_companions
from meshwright.job.pinning import (
    began_without_new_tokens,
    pin_adapter,
    pin_model,
    pin_source,
    pin_task,
    pin_warmup,
    without_packing,
)
from meshwright.job.quantize import check_quantize
from meshwright.job.tokens import warn_of_untrained_end, with_new_tokens
from meshwright.models.choose import language_provider, own_provider
from meshwright.models.language.head import SCORE
from meshwright.models.language.provider import LanguageModelProvider, as_language_model
from meshwright.models.provider import ModelProvider
from meshwright.tasks.choose import named_task
from meshwright.tasks.language import LanguageTask, LogitsTask
from meshwright.tasks.task import Frozen, Task
from meshwright.weights.adapter import Adapter
from meshwright.weights.source import Source, open_source

logger = logging.getLogger(__name__)
_USED_WITHOUT_FILES = {"tokenizer", "add_tokens", "eos_token", "shuffle", "seq_len"}
"""The keys of `[data]` that also hold for a user's own datasets."""


@dataclass(frozen=True)
class Resolved:
    config: Config
    """The job with absolute paths and the source's revision pinned. Its layout is as the user gave it."""
    provider: ModelProvider
    tokenizer: Tokenizer | None
    code: Code
    datasets: Datasets
    total_steps: int = 0
    total_samples: int = 0
    task: Task = field(default_factory=LanguageTask)
    companions: dict[Frozen, Companion] = field(default_factory=dict)
    """The task's frozen models that have a source of their own."""
    dropout: bool = True
    adapter: Adapter | None = None
    """That of `lora.init_from`."""
    keeps_details: bool = False

    @property
    def language(self) -> LanguageModelProvider | None:
        """The provider again, unless the model is the user's own."""
        return as_language_model(self.provider)

    def with_model_options(self, **changes: Any) -> "Resolved":
        """Change a language model's `ModelOptions`. A user's own model has none, and stays as it is."""
        return replace(self, provider=self.language.with_options(**changes)) if self.language else self

    def with_token_losses(self) -> "Resolved":
        """Have each step keep the loss of each row, and of each token if the model can tell."""
        return replace(self.with_model_options(by_token=True), keeps_details=True)

    def without_dropout(self) -> "Resolved":
        return replace(self.with_model_options(dropout=False), dropout=False)


def resolve(
    config: Config, world_size: int, code: Code | None = None, progress: bool = False, fetch: bool = True
) -> Resolved:
    """Check a job and prepare its data. Without `fetch`, of a Hub model only the config is needed."""
    layout = config.distributed.resolve(world_size)
    config = _absolute(config)
    code = load_code(config, code or Code())
    _refuse_unused(config, code)
    config = config if code.schedule else pin_warmup(config)
    config, adapter = pin_adapter(pin_task(config))
    config, source = pin_source(config)
    if code.model is None:
        config = _with_vocabulary(pin_model(config, source), source, adapter)
    task = code.task or named_task(config.task)
    config = _following(task, config, code)
    if config.model.quantize:
        check_quantize(layout)
    companions = open_companions(task, config)
    # A first look with a stand-in vocabulary refuses a bad model or layout before a corpus is tokenized.
    provider = choose_provider(config, code, source, task.traits.scores, vocab_size=2**20)
    _check_layout(provider, companions, layout)
    language = as_language_model(provider)
    if config.train.float8 and not (language and language.supports_float8):
        raise InputError(
            f"train.float8 needs a model that runs on the flat stream, not {provider.describe()}."
        )
    for model in filter(None, [language, *(companion.provider for companion in companions.values())]):
        if (
            config.data.pack
            and code.data is None
            and task.traits.rows == "documents"
            and not model.keeps_documents_apart
        ):
            logger.warning(
                "%s lets packed documents attend to each other, so packing is off.", model.describe()
            )
            config = without_packing(config)

    if code.data is None:
        config, tokenizer, corpus = open_data(config, source, task, progress)
        datasets, needed = from_corpus(corpus), corpus.max_token_id + 1
    else:
        tokenizer, datasets, needed = open_tokenizer(config, source), from_user(code.data), 0
        check_samples(datasets, task.traits.rows)
    if code.model is None:
        if source is None and not config.model.config.keys() & {"vocab_size", "text_config"}:
            if not (size := max(tokenizer.vocab_size if tokenizer else 0, needed)):
                raise InputError("model.config.vocab_size is required with your own data and no tokenizer.")
            config = config.replace(model={"config": {**config.model.config, "vocab_size": size}})
        provider = language = language_provider(config, source, task.traits.scores)
        _check_layout(provider, companions, layout)
        _check_fit(config, provider, needed)
        config = config if adapter is None else with_targets(config, adapter, provider)
    for companion in companions.values():
        with naming(companion.name):
            if fetch:
                companion.check_tokens(tokenizer, (language or companion.provider).vocab_size)
                companion.source.fetch()
            _check_fit(config, companion.provider, needed)
    if source is not None and fetch and source.files is None:  # A stored run may no longer need its base.
        source.fetch()
    if language and tokenizer and datasets.corpus and any(len(s.labels) for s in datasets.corpus.stores):
        warn_of_untrained_end(config, language, tokenizer)
    if language is None and code.task is None:
        task = _task_for_logits(config, datasets)
    resolved = Resolved(
        config,
        provider,
        tokenizer,
        code,
        datasets,
        *_length(config, datasets),
        task,
        companions,
        adapter=adapter,
    )
    _check_steps(config, datasets, resolved.total_steps)
    resolved = resolved.with_token_losses() if len(datasets.sources) > 1 else resolved
    return resolved if task.traits.dropout else resolved.without_dropout()


def resolve_model(config: Config) -> Resolved:
    """Resolve a job's model and tokenizer alone, for one process and without data."""
    alone = config.model_copy(update={"distributed": DistributedConfig()})
    data = DataConfig(**config.data.model_dump(include=_USED_WITHOUT_FILES, exclude_unset=True))
    resolved = resolve(alone.model_copy(update={"data": data}), 1, Code(data=Data()))
    kept = {"distributed": config.distributed, "data": config.data}
    return replace(resolved, config=resolved.config.model_copy(update=kept))


def _following(task: Task, config: Config, code: Code) -> Config:
    """Write into the job the defaults that follow from its task's traits."""
    optimizer = config.optimizer
    if config.lora and config.lora.dropout and not task.traits.dropout:
        raise InputError("lora.dropout would have no effect, since the task turns dropout off; leave it out.")
    if task.traits.rows != "documents" and code.data is None and "pack" not in config.data.model_fields_set:
        config = config.replace(data={"pack": False})
    if task.traits.scores and optimizer.name == "muon" and "muon_except" not in optimizer.model_fields_set:
        config = config.replace(optimizer={"muon_except": [*optimizer.muon_except, SCORE]})
    return config


def _with_vocabulary(config: Config, source: Source | None, adapter: Adapter | None) -> Config:
    data = config.data
    if source is None:
        if config.model.new_tokens:
            raise InputError("model.new_tokens needs model.source.")
        return config
    tokenizer = (
        open_tokenizer(config, source) if data.tokenizer or data.add_tokens or data.eos_token else None
    )
    return with_new_tokens(config, source, adapter, tokenizer, began_without_new_tokens(config))


def task_of(config: Config) -> Task:
    """The job's task, for a command that does not resolve the job."""
    return load_code(config, Code(), only=["task"]).task or named_task(config.task)


def _check_layout(
    provider: ModelProvider, companions: dict[Frozen, Companion], layout: DistributedConfig
) -> None:
    language = as_language_model(provider)
    is_dense = language is not None and not language.balancing.layers
    ep_is_for_others = is_dense and any(c.provider.balancing.layers for c in companions.values())
    provider.check(layout.model_copy(update={"ep": 1}) if ep_is_for_others else layout)
    for companion in companions.values():
        companion.check(layout)


def _task_for_logits(config: Config, datasets: Datasets) -> Task:
    """The task of a user's own model that comes without one."""
    if config.task.name != "language":
        raise InputError(f"task.name={config.task.name!r} needs a [model], and not a model of your own.")
    if datasets.corpus is not None and config.data.pack:
        logger.warning(
            "Your model gets only input_ids, so packed documents attend to each other. To keep them apart, "
            "set data.pack=false, or give a task that passes position_ids."
        )
    return LogitsTask()


def open_data(
    config: Config, source: Source | None, task: Task, progress: bool
) -> tuple[Config, Tokenizer | None, Corpus]:
    if config.data.train is None and config.data.eval is None:
        raise InputError("data.train is required: a file, glob or folder to train on.")
    for model, name in frozen_sources(task).items():  # A student from scratch takes its teacher's tokens.
        with naming(name):
            is_missing = config.data.tokenizer is None and source is None
            if is_missing and (other := open_source(model.source or "", model.revision)).has_tokenizer:
                config = config.replace(data={"tokenizer": other.name})
    if source is None and config.data.tokenizer is None and (config.data.add_tokens or config.data.eos_token):
        config = config.replace(data={"tokenizer": "bytes"})
    tokenizer = open_tokenizer(config, source)
    try:
        return config, tokenizer, open_corpus(config.data, tokenizer, task.traits.rows, progress=progress)
    except InputError:
        if tokenizer is not None or source is not None:
            raise
    # The rows may be text, so try the byte tokenizer. Any other fault is raised again.
    return open_data(config.replace(data={"tokenizer": "bytes"}), source, task, progress)


def _absolute(config: Config) -> Config:
    def of(path: str | None) -> str | None:
        return path and absolute(path)

    return config.model_copy(update={"data": config.data.absolute()}).replace(
        run={"dir": of(config.run.dir)},
        model={"files": of(config.model.files)},
        code={"path": of(config.code.path)},
        checkpoint={"branch_from": of(config.checkpoint.branch_from), "dir": of(config.checkpoint.dir)},
        export={"dir": of(config.export.dir)},
        **({"samples": {"file": of(config.samples.file)}} if config.samples else {}),
    )


def _refuse_unused(config: Config, code: Code) -> None:
    """A section that the user's own object replaces may not be set as well."""
    still_used = {
        "model": {"freeze", "save_frozen"},
        "data": _USED_WITHOUT_FILES,
        "task": set(),
        "optimizer": {"groups", "offload"},
        "schedule": set(),
    }
    defaults = Config(task=config.task).model_dump() | {"task": Config().task.model_dump()}
    for name in (name for name in still_used if getattr(code, name) is not None):
        for key, value in getattr(config, name).model_dump(exclude=still_used[name]).items():
            if value != defaults[name][key]:
                raise InputError(f"{name}.{key} would have no effect with your own {name}; leave it out.")


def open_tokenizer(config: Config, source: Source | None) -> Tokenizer | None:
    if config.data.tokenizer is not None:
        pinned = {config.task.frozen_source: config.task.revision}
        pinned |= {config.lora.init_from: config.lora.revision} if config.lora else {}
        tokenizer = load_tokenizer(config.data.tokenizer, pinned.get(config.data.tokenizer))
    elif source is not None and source.has_tokenizer:
        tokenizer = load_tokenizer(source.name, source.revision)
    elif source is not None and (config.data.add_tokens or config.data.eos_token):
        raise InputError(f"New tokens need a tokenizer, and {source.name} has none; set data.tokenizer.")
    else:
        return None
    if config.data.add_tokens or config.data.eos_token:
        tokenizer = tokenizer.with_tokens(config.data.add_tokens, config.data.eos_token)
    return tokenizer.with_chat_template(config.data.chat_template)


def choose_provider(
    config: Config, code: Code, source: Source | None, scores: bool, vocab_size: int | None = None
) -> ModelProvider:
    if code.model is None:
        return language_provider(config, source, scores, vocab_size)
    if scores:
        raise InputError("A task that sets `scores` needs a [model], and not a model of your own.")
    return own_provider(code.model)


def _check_fit(config: Config, provider: LanguageModelProvider, needed: int) -> None:
    if needed > provider.vocab_size:
        raise InputError(
            f"The data holds the token id {needed - 1}, but the model's vocab_size is {provider.vocab_size}; "
            "use the model's own tokenizer, or a larger model.config.vocab_size."
        )
    if (most := provider.max_positions) and config.data.seq_len > most:
        raise InputError(f"data.seq_len={config.data.seq_len} is more than the model's {most} positions.")


def _length(config: Config, datasets: Datasets) -> tuple[int, int]:
    """The run's steps and samples."""
    train = config.train
    if not datasets.sources:
        return 0, 0
    if train.steps is not None:
        return train.steps, train.samples_in(train.steps)
    if train.tokens is not None:
        if datasets.corpus is None:
            raise InputError("train.tokens needs the built-in data; give train.steps or train.epochs.")
        pairs = zip(datasets.corpus.train, datasets.weights, strict=True)
        steps = train.steps_for(train.tokens / sum(w * s.stats.tokens / len(s) for s, w in pairs))
        return steps, train.samples_in(steps)
    if datasets.has_iterable:
        raise InputError("An iterable dataset has no length, so the run needs train.steps.")
    samples = math.ceil((train.epochs or 1) * sum(map(len, datasets.sources)) - 1e-9) or 1
    return train.steps_for(samples), samples


def _check_steps(config: Config, datasets: Datasets, total_steps: int) -> None:
    train, sources = config.train, len(datasets.sources)
    for phase in train.phases if sources else ():
        if phase.weights and len(phase.weights) != sources:
            raise InputError(
                f"The phase of step {phase.step} needs a weight for each of the {sources} sources."
            )
    for key, steps in {"phases": [p.step for p in train.phases], "skip_steps": train.skip_steps}.items():
        if sources and max(steps, default=0) > total_steps:
            raise InputError(f"train.{key} has step {max(steps)}, beyond the run's {total_steps} steps.")
