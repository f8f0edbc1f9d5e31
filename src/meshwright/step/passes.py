"""The passes without gradients that a task runs over each batch before its loss."""

from contextlib import nullcontext
from functools import partial

from torch.profiler import record_function

from meshwright.job.frozen import build_frozen
from meshwright.job.resolve import Resolved
from meshwright.runtime.session import Runtime
from meshwright.step.executor import Executor, MakePipeline
from meshwright.step.task_calls import TaskCalls


class Passes:
    """Every method is a collective call."""

    def __init__(self, resolved: Resolved, trained: Executor, runtime: Runtime, make_pipeline: MakePipeline):
        self._passes = resolved.task.forward_passes()
        wanted = dict.fromkeys(run.model for run in self._passes.values())
        self.frozen = {key: build_frozen(key, trained.model, resolved, runtime) for key in wanted if key}
        self._executors = dict.fromkeys(wanted, trained) | {
            key: Executor(frozen.model, runtime, make_pipeline)
            for key, frozen in self.frozen.items()
            if frozen.model is not trained.model
        }
        self.flops_per_token = sum(
            self._executors[r.model].model.forward_flops for r in self._passes.values()
        )

    def fill(self) -> None:
        """Give the frozen models their weights."""
        for frozen in self.frozen.values():
            frozen.fill()

    def run(self, calls: TaskCalls, count: int) -> None:
        for name, run in self._passes.items():
            executor = self._executors[run.model]
            with record_function(name), self.frozen[run.model].in_use() if run.model else nullcontext():
                executor.forward(partial(calls.forward_pass, name, run, executor.model), count)
        if self._passes:
            calls.after_passes()
