"""Hooks into the loop."""

from collections.abc import Mapping
from typing import Any


class Callback:
    """Every method is called on every rank, with the `Trainer`. Any rank may call `trainer.stop()`."""

    def on_start(self, trainer: Any) -> None:
        """Called after any resume, before the first step."""

    def on_step(self, trainer: Any, metrics: Mapping[str, Any]) -> None:
        """Called with the step's line of `metrics.jsonl`."""

    def on_evaluation(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        """Called with the `eval/` values, before `on_step` of the same step."""

    def on_checkpoint(self, trainer: Any, step: int) -> None:
        """Called once the step's state is captured, while it is still being written."""

    def on_end(self, trainer: Any, result: Any) -> None:
        """Called with the `Result` once the last checkpoint is committed, but not after a failure."""
