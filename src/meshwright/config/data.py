"""The `[data]` section."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from meshwright.config.paths import absolute
from meshwright.config.section import Count, Number, Positive, Section

Name = Annotated[str, Field(min_length=1)]
Format = Literal["text", "json", "jsonl", "csv", "tsv", "parquet", "arrow", "npy", "bin"]
LearnTurns = Literal["all", "last", "each"]
# These are arguments of Transformers' rendering, and no options of a template.
RESERVED_OPTIONS = {
    *("messages", "conversations", "tools", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "return_assistant_tokens_mask"),
}


class Columns(Section):
    """Which columns make a row, for files that do not use the usual names."""

    text: Name | None = None
    """A document, learned whole."""
    messages: Name | None = None
    """A conversation."""
    prompt: Name | None = None
    """What the model is given. Needs `completion`."""
    completion: Name | None = None
    """What the model learns to answer."""
    input_ids: Name | None = None
    """Token ids."""
    labels: Name | None = None
    """Labels that line up with `input_ids`; -100 is ignored."""
    chosen: Name | None = None
    """The better answer of a pair. Needs `rejected`, and may have a `prompt`."""
    rejected: Name | None = None
    """The worse answer."""
    margin: Name | None = None
    """By how much a reward model should prefer `chosen`."""
    label: Name | None = None
    """Whether the answer of `completion` or `messages` is a good one, for `kto`."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        given = set(self.model_dump(exclude_none=True))
        is_document = given in ({"text"}, {"input_ids"}, {"input_ids", "labels"})
        is_answer = given - {"label"} in ({"messages"}, {"prompt", "completion"})
        if not (is_document or is_answer or given - {"prompt", "margin"} == {"chosen", "rejected"}):
            raise ValueError(
                "give text, or messages, or prompt and completion, or input_ids (and labels), or chosen and "
                "rejected (and prompt)"
            )
        return self

    def spellings(self) -> list[dict[str, str]]:
        """Each set of names that a file may have, by meaning."""
        return [self.model_dump(exclude_none=True)]

    def expected(self) -> str:
        return f"data.columns asks for {' and '.join(map(repr, self.spellings()[0].values()))}"


class DataSource(Section):
    """One set of files, or one Hugging Face dataset."""

    path: Name | None = None
    """A file, glob or folder, which may be a URL."""
    dataset: Name | None = None
    """The Hub id of a dataset, instead of `path`. Needs the `datasets` extra."""
    subset: Name | None = None
    """The dataset's configuration."""
    split: Name | None = None
    """The dataset's split. Default: `train`."""
    revision: Name | None = None
    """A branch, tag or commit of the dataset."""
    weight: Annotated[Number, Field(gt=0, le=1e18)] | None = None
    """This source's share of a mixture's sequences, relative to the others. Default: its length."""
    format: Format | None = None
    """How the files are read. Default: by their names."""
    columns: Columns | None = None
    """Replaces `data.columns` for this source."""
    token_dtype: Literal["uint8", "uint16", "int32", "uint32", "int64"] | None = None
    """The little-endian integers of raw `.bin` files. Default: `uint16`."""
    document_end: Count | None = None
    """The id that ends a document in flat token files. Default: a Hugging Face tokenizer's end token."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.path is None) == (self.dataset is None):
            raise ValueError("give either path or dataset")
        unused = ("subset", "split", "revision") if self.path else ("format", "token_dtype", "document_end")
        for key in unused:
            if getattr(self, key) is not None:
                raise ValueError(f"{key} does not apply to a {'path' if self.path else 'dataset'}")
        return self


class DataConfig(Section):
    """What to train on, and how it becomes sequences."""

    train: str | DataSource | list[str | DataSource] | None = None
    """A file, glob or folder; a table that describes a source; or a list of these, which is a mixture."""
    eval: str | DataSource | dict[str, str | DataSource] | None = None
    """Held-out data: one source, or a table of named sources."""
    eval_fraction: Annotated[Number, Field(gt=0, lt=1)] | None = None
    """Hold out this share from the end of each training source."""
    columns: Columns | None = None
    """Columns chosen by name, such as `{prompt = "problem", completion = "solution"}`."""
    tokenizer: str | None = None
    """`bytes`, a Hub id or a folder. Default: the model's own, or `bytes` for a model from scratch."""
    add_tokens: list[Name] = []
    """Special tokens to add to the tokenizer and the model. Under LoRA their rows are trained, new or not."""
    eos_token: Name | None = None
    """The token that ends a document, in place of the tokenizer's. It is treated like one of `add_tokens`."""
    chat: bool = True
    """Make a prompt and its completion one exchange, if the tokenizer has a chat template."""
    chat_template: Name | None = None
    """A Jinja file that replaces the tokenizer's chat template, or `plain` for a built-in one."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Options for the chat template, such as `{enable_thinking = false}`. A row's own take precedence."""
    learn_turns: LearnTurns = "all"
    """Which answers of a conversation are learned: all, those after the last question, or each as a row."""
    left_out: Literal["refuse", "drop", "accept"] = "refuse"
    """What happens to a row of which the chat template leaves out a part. Such rows are counted."""
    seq_len: Annotated[Positive, Field(le=2**24)] = 512
    """Positions in a sequence. Of a pair, it limits the prompt with one answer."""
    pack: bool = True
    """Fill each sequence with several documents. Off: one row a sequence. Not for pairs or labels."""
    overlong: Literal["truncate", "drop", "refuse", "split"] = "truncate"
    """What happens to a row longer than `seq_len`. `split` cuts text into parts, and truncates other rows."""
    shuffle: bool = True
    """Take the sequences in a seeded order that changes each epoch. Off: in the files' order."""
    cache_dir: str | None = None
    """Where tokenized data is kept. Default: `$MESHWRIGHT_CACHE`, or `meshwright` in the user's cache."""

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _single_source(cls, value: Any) -> Any:
        # Without this, a source with a misspelt key would pass as a table of named sets.
        is_source = isinstance(value, dict) and ("path" in value or "dataset" in value)
        return DataSource.model_validate(value) if is_source else value

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_options(cls, value: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if reserved := sorted(RESERVED_OPTIONS & value.keys()):
            raise ValueError(f"{reserved[0]} is not an option of a template")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        held_out = list(self.eval.values()) if isinstance(self.eval, dict) else [self.eval]
        training = self.train if isinstance(self.train, list) else [self.train]
        if not (training and held_out) or "" in training + held_out:
            raise ValueError("train and eval may be left out, but not empty")
        if len({source.weight is None for source in self.train_sources()}) > 1:
            raise ValueError("give a weight to every source of train, or to none")
        if any(source.weight is not None for source in self.eval_sources().values()):
            raise ValueError("a source of eval takes no weight")
        if self.eval_fraction is not None and "" in self.eval_sources():
            raise ValueError(
                "eval and eval_fraction each give the held-out set; give one, or name eval's sets"
            )
        if self.eval_fraction is not None and "fraction" in self.eval_sources():
            raise ValueError("eval_fraction's set is called \"fraction\"; give eval's another name")
        if self.eval_fraction is not None and self.train is None:
            raise ValueError("eval_fraction needs train")
        return self

    def train_sources(self) -> list[DataSource]:
        """The sources of the mixture, with defaults filled in."""
        entries = self.train if isinstance(self.train, list) else [self.train]
        return [self._source(entry) for entry in entries if entry is not None]

    def eval_sources(self) -> dict[str, DataSource]:
        """The held-out sources by name; one without a name is under ""."""
        entries = self.eval if isinstance(self.eval, dict) else {"": self.eval}
        return {name: self._source(entry) for name, entry in entries.items() if entry is not None}

    def _source(self, entry: str | DataSource) -> DataSource:
        source = DataSource(path=entry) if isinstance(entry, str) else entry
        return source.model_copy(update={"columns": source.columns or self.columns})

    def absolute(self) -> "DataConfig":
        """Return a copy whose paths mean the same from any working directory."""
        paths = {"train": self.train, "eval": self.eval, "cache_dir": self.cache_dir}
        if self.chat_template != "plain":
            paths["chat_template"] = self.chat_template
        if self.tokenizer != "bytes" and _is_folder(self.tokenizer):
            paths["tokenizer"] = self.tokenizer
        return self.model_copy(update={key: _absolute(v) for key, v in paths.items() if v is not None})


def _is_folder(name: str | None) -> bool:
    return bool(name) and os.path.isdir(_absolute(name))  # noqa: PTH112 (`Path` raises for a long name)


def _absolute(value: Any) -> Any:
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    if isinstance(value, dict):
        return {name: _absolute(item) for name, item in value.items()}
    if isinstance(value, DataSource):
        if value.path is not None:
            return value.model_copy(update={"path": _absolute(value.path)})
        if _is_folder(value.dataset):
            return value.model_copy(update={"dataset": _absolute(value.dataset)})
        return value
    return absolute(value)
