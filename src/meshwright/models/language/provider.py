"""What meshwright knows of a causal language model, whichever implementation runs it.

Every stage of such a model is called with these keyword arguments, each [rows, seq_len] and best given as a
numpy array: `input_ids`, and optionally `position_ids`, `attention_mask` and `targets`. The last stage
returns a dict that holds the `output` that was asked for. docs/models.md describes the call in full.
"""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from meshwright.config import DistributedConfig
from meshwright.errors import InputError
from meshwright.kernels.choose import Kernels, choose_kernels
from meshwright.kernels.compiling import compiles
from meshwright.models.language.balancing import Balancing, load_metrics
from meshwright.models.language.head import SCORE, Head
from meshwright.models.language.request import KEYS, read_request
from meshwright.models.language.stream import Stream, as_rows, on_host
from meshwright.models.provider import ModelProvider
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Shard
from meshwright.weights.grow import grown
from meshwright.weights.lazy import LazyTensor
from meshwright.weights.load import fill
from meshwright.weights.mappers import Tensors
from meshwright.weights.source import Source

GIVES_SCORES = "model gives scores"
"""The identity's key for `ModelOptions.scores`."""
ROW_KEYS = ("input_ids", "position_ids", "attention_mask", "targets")


@dataclass(frozen=True)
class ModelOptions:
    """The settings of a job that change how its model is built."""

    seq_len: int = 1024
    compile: Any = False
    float8: str | None = None
    balancing: str = "aux_loss"
    balancing_bias_rate: float = 0
    dropout: bool = True
    kernels: Kernels | None = None
    """In place of those that the device would get."""
    check: bool = True
    new_tokens: range | None = None
    """The ids that the source does not know."""
    scores: bool = False
    """Whether one score for each token replaces the logits."""
    by_token: bool = False
    """Whether an output `NAME_sum` comes with `NAME_by_token`: its terms, without gradients."""


class StandIn(NamedTuple):
    """A narrow copy of a model, on which a layout is checked. Both functions take a seed."""

    provider: "LanguageModelProvider"
    rows: Callable[[int], dict[str, np.ndarray]]
    gradients: Callable[[int], dict[str, Tensor]]
    """Those of the rows' mean loss, from an independent implementation."""


class LanguageModelProvider(ModelProvider):
    """A provider whose model has a `config.json`, takes the built-in task's inputs and can be exported."""

    implementation: str
    """Its value of `model.implementation`."""
    vocab_size: int
    max_positions: int | None = None
    """The longest sequence that the model can read, if there is a limit."""
    supports_float8 = False
    shares_prompts = False
    """Whether a prompt that several answers continue can be computed once."""
    balancing = Balancing()
    """If it names layers, each stage has a `balancer`."""
    expert_load: Tensor | None = None
    """[sparse layers, experts]: how many of the last step's tokens chose each expert."""
    omitted_ties: Mapping[str, str] = {}
    """The weights of Transformers' class that this model leaves out, and the weight that each is tied to."""

    left_out: Collection[str] = ()
    """The source's modules that are not built, such as a vision tower. Old checkpoints may hold them."""

    def __init__(self, config: dict[str, Any], source: Source | None, options: ModelOptions) -> None:
        """`config` holds the keys of `config.json`, with the job's changes."""
        self.config, self.source, self.options = config, source, options

    @property
    def keeps_documents_apart(self) -> bool:
        """Whether a document that is packed with others gives what it gives alone."""
        return True

    def stand_in(self, layout: DistributedConfig) -> StandIn | None:
        """None if the model needs no check, or cannot have one."""
        return None

    def notes(self, layout: DistributedConfig) -> list[str]:
        """Warnings about the model in this layout."""
        return []

    @property
    def output_layer(self) -> str:
        """The name of the module that scores replace."""
        return "lm_head"

    @property
    def vocabulary_weights(self) -> list[str]:
        """The tensors with a row for each token. The output layer's weight is the last, or else its tie."""
        raise NotImplementedError

    def grow(self, tensors: Tensors) -> Tensors:
        """A source's tensors with rows for the new tokens."""
        if (new := self.options.new_tokens) is None:
            return tensors
        names = [
            name for name in (*self.vocabulary_weights, f"{self.output_layer}.weight") if name in tensors
        ]
        return {**tensors, **{name: grown(tensors[name], self.vocab_size, new) for name in names}}

    def projections(self, module: Any) -> list[str]:
        """The names of a stage's weights that `model.quantize` can keep in four bits."""
        raise NotImplementedError

    @property
    def replaced(self) -> tuple[list[str], list[str]]:
        """The patterns of weights that this model adds to a causal one, and of those that it drops."""
        return ([SCORE], [f"{self.output_layer}.*"]) if self.options.scores else ([], [])

    def pretrained_tensors(self) -> dict[str, LazyTensor]:
        """The source's tensors under the model's names, or none without a source."""
        return {}

    def exported_tensors(self, trained: Tensors) -> Tensors:
        """The model's tensors as its files hold them, with whatever of the source was left out."""
        mapper = self.mapper()
        return mapper.inverse()(trained) if mapper else trained

    def name_in_source(self, name: str) -> str:
        """The name that one of the model's tensors or modules has in the source's own class."""
        return name

    def architecture(self) -> dict[str, Any]:
        """The part of the identity that the model's config decides."""
        return {}

    def identity(self) -> dict[str, Any]:
        scores = {GIVES_SCORES: True} if self.options.scores else {}
        return self.architecture() | scores | {"model.source": self.source and self.source.identity}

    def with_options(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        changed.options = replace(self.options, **changes)
        return changed

    def make_head(self, runtime: Runtime) -> Head:
        compiled = compiles(self.options.compile, runtime.device)
        kernels = self.options.kernels or choose_kernels(runtime.device, runtime.dtype, compiled)
        return Head(
            self.vocab_size,
            kernels,
            runtime.mesh,
            runtime.layout.loss_parallel,
            by_token=self.options.by_token,
        )

    def load(self, shards: Sequence[Shard], runtime: Runtime) -> Collection[str]:
        return fill(shards, self.pretrained_tensors())

    def prepare_inputs(self, inputs: Any, runtime: Runtime, earlier: Any = None) -> Any:
        """Add the stream of real tokens, which every stage and a reference model then share."""
        if not isinstance(inputs, Mapping) or "input_ids" not in inputs:
            raise InputError(f"The task's inputs to {self.describe()} must be a dict with input_ids.")
        request = read_request(inputs, self.options.scores)
        rows = on_host(*(inputs.get(key) for key in ROW_KEYS[:-1]), request.targets_of(inputs))
        shares = self.shares_prompts and not request.compares_models
        stream = earlier and earlier["stream"]
        if not (stream and stream.is_of(rows, self.vocab_size, shares)):
            stream = Stream(rows, self.vocab_size, runtime.mesh, runtime.device, shares_prompts=shares)
        others = {key: value for key, value in inputs.items() if key not in KEYS}
        return (
            others | dict(zip(ROW_KEYS, as_rows(rows), strict=True)) | {"stream": stream, "request": request}
        )

    def end_pass(self, stages: Sequence[Any]) -> None:
        for stage in stages:
            stage.language_head.kept.clear()

    def count_step(self, stages: Sequence[Any], runtime: Runtime) -> Tensor | None:
        if not self.balancing.layers:
            return None
        shape = len(self.balancing.layers), self.balancing.experts
        load = torch.zeros(shape, dtype=torch.int64, device=runtime.device)
        for stage in stages:
            stage.balancer.report_load(load)
        return load

    def use_counts(
        self, counts: Tensor, stages: Sequence[Any], runtime: Runtime, applied: bool
    ) -> dict[str, float]:
        self.expert_load = counts.long()
        for stage in stages if applied else ():
            stage.balancer.move_biases(self.expert_load, runtime.device)
        return load_metrics(self.expert_load)


def as_language_model(provider: ModelProvider) -> LanguageModelProvider | None:
    """None for a user's own model."""
    return provider if isinstance(provider, LanguageModelProvider) else None
