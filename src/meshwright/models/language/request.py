"""What a caller asks a language model for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from meshwright.config.task import Divergence
from meshwright.errors import InputError
from meshwright.models.language.distribution import Distribution

BY_TARGET = ("loss_sum", "logprobs", "distribution", "divergence_sum")
"""The outputs that are computed at the positions which have a target."""
KEYS = ("output", "teacher", "divergence", "temperature")


@dataclass(frozen=True, eq=False)
class Request:
    outputs: tuple[str, ...]
    teacher: Distribution | None = None
    """Only the last stage has it."""
    divergence: Divergence = "forward"
    temperature: float = 1

    def targets_of(self, inputs: Mapping[str, Any]) -> Any:
        """The targets, if any output needs them."""
        return inputs.get("targets") if any(name in BY_TARGET for name in self.outputs) else None

    @property
    def compares_models(self) -> bool:
        """Whether two models must put each token in the same place of their streams."""
        return "distribution" in self.outputs or "divergence_sum" in self.outputs


def read_request(inputs: Mapping[str, Any], gives_scores: bool) -> Request:
    """The request that a task's `inputs` make with the `KEYS`."""
    has_targets = inputs.get("targets") is not None
    asked = inputs.get("output") or ("scores" if gives_scores else "loss_sum" if has_targets else "logits")
    outputs = tuple(asked) if isinstance(asked, list | tuple) else (asked,)
    usable = (
        ("scores", "hidden")
        if gives_scores
        else ("logits", "last_logits", "hidden", *(BY_TARGET if has_targets else ()))
    )
    for name in outputs:
        if name not in usable and gives_scores:
            raise InputError(f"output={name!r} must be scores or hidden, since the task sets `scores`.")
        if name not in usable:
            raise InputError(
                f"output={name!r} must be logits, last_logits or hidden, or with targets one of "
                f"{', '.join(BY_TARGET)}."
            )
    options = {key: inputs[key] for key in KEYS[1:] if key in inputs}
    if options and "divergence_sum" not in outputs:
        raise InputError(f"{' and '.join(options)} would have no effect without output='divergence_sum'.")
    request = Request(outputs, **options)
    if request.divergence not in get_args(Divergence) or not request.temperature > 0:
        raise InputError(f"divergence must be one of {get_args(Divergence)}, and temperature above 0.")
    return request
