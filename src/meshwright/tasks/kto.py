"""Kahneman-Tversky optimisation (arXiv:2402.01306), from answers that are each labelled good or bad."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from meshwright.observe.metrics import Mean, Metric
from meshwright.tasks.language import LanguageTask
from meshwright.tasks.task import Context, Frozen, Loss, Pass, Traits


class KTOTask(LanguageTask):
    """It moves a good answer's log-ratio above an estimate of the KL divergence, and a bad one's below."""

    traits = Traits(rows="labelled", dropout=False)

    def __init__(
        self,
        beta: float = 0.1,
        desirable_weight: float = 1,
        undesirable_weight: float = 1,
        reference: str | None = None,
        revision: str | None = None,
    ) -> None:
        self.beta, self.weights = beta, (desirable_weight, undesirable_weight)
        self.frozen = Frozen(reference, revision)

    def forward_passes(self) -> dict[str, Pass]:
        return {
            "reference": Pass(_sums, self.frozen),
            "reference, mismatched": Pass(_sums, self.frozen, _mismatched),
            "mismatched": Pass(_sums, None, _mismatched),
        }

    def after_passes(self, batch: Any, context: Context) -> None:
        ratios = context.kept["mismatched"] - context.kept["reference, mismatched"]
        context.scratch["kl"] = context.global_mean(ratios).clamp(min=0)

    def inputs(self, batch: Any, context: Context) -> dict[str, Any]:
        return super().inputs(batch, context) | {"output": "logprobs"}

    def loss(self, outputs: Any, batch: Any, context: Context) -> Loss:
        rewards, is_good, kl = (
            self.predict(outputs, batch, context),
            batch["label"] != 0,
            context.scratch["kl"],
        )
        gains = (rewards - self.beta * kl) * torch.where(is_good, 1, -1)
        metrics = context.metrics
        metrics["rewards"]["chosen"].update(rewards, is_good)
        metrics["rewards"]["rejected"].update(rewards, ~is_good)
        metrics["margin"].update(rewards, is_good)
        metrics["accuracy"].update(gains > 0)
        metrics["kl"].update(kl.expand_as(rewards))
        return Loss(torch.where(is_good, *self.weights) * torch.sigmoid(-gains), aux=outputs.get("aux_loss"))

    def predict(self, outputs: Any, batch: Any, context: Context) -> Tensor:
        """Each answer's reward."""
        return self.beta * (_sums(outputs) - context.kept["reference"])

    def metrics(self) -> Any:
        rewards = {"chosen": Mean(), "rejected": Mean()}
        return {"rewards": rewards, "margin": _Margin(), "accuracy": Mean(), "kl": Mean()}


def _sums(outputs: Any, *_: Any) -> Tensor:
    return outputs["logprobs"].sum(-1)


def _mismatched(batch: Any, context: Context) -> dict[str, Any]:
    """Each prompt with the answer of the next row in the global batch."""
    rows = {key: context.host[f"next_{key}"].numpy() for key in ("input_ids", "attention_mask", "targets")}
    return rows | {"output": "logprobs"}


class _Margin(Metric):
    """The good answers' mean reward, less the bad ones'."""

    slots: ClassVar = {"rewards": ("sum", (2,)), "rows": ("sum", (2,))}

    def observe(self, *values: Tensor) -> None:
        rewards, is_good = values
        groups = torch.stack([is_good, ~is_good])
        self.add(rewards=(rewards * groups).sum(1), rows=groups.sum(1))

    def compute(self, totals: dict[str, Tensor]) -> Any:
        good, bad = totals["rewards"] / totals["rows"]
        return good - bad if totals["rows"].all() else None
