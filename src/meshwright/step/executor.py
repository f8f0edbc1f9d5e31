"""Running a model's stages over a batch's micro-batches. A model without a pipeline is one stage."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from meshwright.job.build import Model
from meshwright.parallel.fsdp import reshard
from meshwright.parallel.pipeline import Pipeline, Run
from meshwright.runtime.session import Runtime

MakePipeline = Callable[[Model, Runtime, bool], Pipeline]


def real_pipeline(model: Model, runtime: Runtime, split_backward: bool) -> Pipeline:
    return Pipeline(model.stages, runtime, split_backward)


class Executor:
    """Training, evaluation and a frozen model's passes all go through one of these."""

    def __init__(
        self, model: Model, runtime: Runtime, make_pipeline: MakePipeline, recompute: str = "none"
    ) -> None:
        self.model, self._last_stage = model, runtime.layout.stage_count - 1
        # A backward in two parts would recompute, or run a compiled graph, once for each part.
        splits = recompute == "none" and not model.compiled and model.provider.splits_backward
        self.pipeline = make_pipeline(model, runtime, splits)

    def forward(self, run: Run, count: int) -> None:
        """Forward alone, in `eval` mode and without gradients."""
        with self._in_eval_mode():
            self.pipeline.forward(run, count)
        for stage in self.model.stages.values():
            reshard(stage)
        self.model.provider.end_pass(list(self.model.stages.values()))

    def train(self, run: Run, call_stage: Run, count: int, shapes: Callable[[], Hashable]) -> None:
        """Forward and backward. A pipeline uses `call_stage` to learn its activations' shapes."""

        def probe(stage: int, index: int, carried: tuple[Tensor, ...]) -> Any:
            with self._in_eval_mode():  # No statistic of a router or a norm may see this pass.
                return None if stage == self._last_stage else call_stage(stage, index, carried)

        self.pipeline.train(run, probe, count, shapes)
        self.model.provider.end_pass(list(self.model.stages.values()))

    @contextmanager
    def _in_eval_mode(self) -> Iterator[None]:
        """Each module gets its own mode back, since a user may keep some of them in `eval`."""
        modes = {m: m.training for stage in self.model.stages.values() for m in stage.modules()}
        for module in modes:
            module.training = False
        try:
            yield
        finally:
            for module, was_training in modes.items():
                module.training = was_training
