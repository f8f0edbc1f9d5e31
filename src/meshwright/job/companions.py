"""The other models that a task runs beside the one that is trained, such as a teacher."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from meshwright.config import Config, DistributedConfig
from meshwright.data.corpus.cache import digest
from meshwright.data.tokenizers.base import Tokenizer
from meshwright.data.tokenizers.load import load_tokenizer
from meshwright.errors import InputError
from meshwright.models.choose import language_provider
from meshwright.models.language.provider import LanguageModelProvider
from meshwright.tasks.task import Frozen, Task
from meshwright.weights.source import Source, open_source

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Companion:
    name: str
    """That of the first pass which runs it."""
    config: Config
    """A job of this model alone."""
    source: Source
    provider: LanguageModelProvider

    @property
    def identity(self) -> dict[str, str]:
        with naming(self.name):
            return {
                f"task.{self.name}": self.source.identity,
                f"task.{self.name} config": digest(self.source.config),
            }

    def check(self, layout: DistributedConfig) -> None:
        with naming(self.name):
            self.provider.check(layout.for_other_model(bool(self.provider.balancing.layers)))

    def check_tokens(self, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        """Refuse a model for which an id means another token. Its `vocab_size` may be padded otherwise."""
        what = f"task.{self.name}={self.source.name!r}"
        if tokenizer is None or not self.source.has_tokenizer:
            if self.provider.vocab_size != vocab_size:
                raise InputError(
                    f"{what} has {self.provider.vocab_size:,} token ids and the model {vocab_size:,}, and "
                    "without both tokenizers nothing shows that they mean the same."
                )
            logger.warning(
                "%s is taken to have the model's tokens; a tokenizer is missing to check it.", what
            )
            return
        ours, theirs = tokenizer.tokens(), load_tokenizer(self.source.name, self.source.revision).tokens()
        if odd := sorted(id for id in ours.keys() | theirs.keys() if ours.get(id) != theirs.get(id)):
            first, second = (repr(t[odd[0]]) if odd[0] in t else "unused" for t in (theirs, ours))
            raise InputError(
                f"{what} has other tokens than the job's tokenizer: {len(odd):,} ids differ, and {odd[0]} is "
                f"{first} there and {second} here. Use a {self.name} with the same tokenizer."
            )


def frozen_sources(task: Task) -> dict[Frozen, str]:
    """Each model of the task's passes that has a source of its own, and the first pass that runs it."""
    models = [(run.model, name) for name, run in task.forward_passes().items()]
    return {model: name for model, name in reversed(models) if model and model.source is not None}


def job_of(model: Frozen, config: Config) -> Config:
    """The job that builds a frozen model like the trained one of `config`, but without its changes."""
    implementation = "transformers" if config.model.implementation == "transformers" else "auto"
    return (
        Config()
        .replace(
            model={"source": model.source, "revision": model.revision, "implementation": implementation},
            data={"seq_len": config.data.seq_len},
            train={"compile": config.train.compile},
            optimizer={"fp32_main_params": False},
        )
        .replace(model={"balancing": "none", "check": config.model.check})
    )


def open_companions(task: Task, config: Config) -> dict[Frozen, Companion]:
    companions = {}
    for model, name in frozen_sources(task).items():
        with naming(name):
            job, source = job_of(model, config), open_source(model.source or "", model.revision)
            companions[model] = Companion(name, job, source, language_provider(job, source))
    return companions


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say in an error which model it is about."""
    try:
        yield
    except InputError as error:
        text = str(error).replace("model.source", f"task.{name}").replace("model.revision", "task.revision")
        raise InputError(text if text.startswith("task.") else f"In the {name}: {text}") from None
