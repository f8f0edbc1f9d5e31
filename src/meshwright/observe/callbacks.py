"""Hooks into the loop."""

from collections.abc import Mapping
from typing import Any


class Callback:
    """Every method is called on every rank, with the `Trainer`. Any rank may call `trainer.stop()`."""

    def on_start(self, trainer: Any) -> None:
        """After any resume, before the first step."""

    def on_step(self, trainer: Any, metrics: Mapping[str, Any]) -> None:
        """With the step's line of `metrics.jsonl`."""

    def on_evaluation(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        """With the `eval/` values, before `on_step` of the same step."""

    def on_checkpoint(self, trainer: Any, step: int) -> None:
        """Once the step's state is captured. It is still being written."""

    def on_end(self, trainer: Any, result: Any) -> None:
        """With the `Result`, after the last checkpoint is committed. Not after a failure."""
