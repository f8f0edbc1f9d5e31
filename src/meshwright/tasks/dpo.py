"""Direct preference optimisation (arXiv:2305.18290), with the losses of SLiC and IPO."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.observe.metrics import Mean
from meshwright.tasks.language import LanguageTask
from meshwright.tasks.task import Context, Frozen, Loss, Pass, Traits


class DPOTask(LanguageTask):
    """It raises the chosen answer's likelihood over the rejected one's, relative to a reference model."""

    traits = Traits(rows="pairs", dropout=False)

    def __init__(
        self,
        beta: float = 0.1,
        loss: str = "sigmoid",
        language_weight: float = 0,
        reference: str | None = None,
        revision: str | None = None,
    ) -> None:
        self.beta, self.language_weight, self.frozen = beta, language_weight, Frozen(reference, revision)
        self.per_token = loss == "ipo"
        self.of_margin = {
            "sigmoid": lambda margin: -F.logsigmoid(beta * margin),
            "hinge": lambda margin: F.relu(1 - beta * margin),
            "ipo": lambda margin: (margin - 1 / (2 * beta)).square(),
        }[loss]

    def forward_passes(self) -> dict[str, Pass]:
        return {"reference": Pass(lambda outputs, *_: outputs["logprobs"].sum(-1), self.frozen)}

    def before_batch(self, batch: Any, context: Context) -> None:
        context.scratch["lengths"] = lengths = (batch["targets"] != -100).sum(-1).clamp(min=1)
        if self.language_weight:
            context.scratch["mean length"] = context.global_mean(lengths[:, 0])

    def inputs(self, batch: Any, context: Context) -> dict[str, Any]:
        return super().inputs(batch, context) | {"output": "logprobs"}

    def loss(self, outputs: Any, batch: Any, context: Context) -> Loss:
        sums = outputs["logprobs"].sum(-1)  # [pairs, 2], with the chosen answer first.
        ratios = sums - context.kept["reference"]
        chosen, rejected = (ratios / context.scratch["lengths"] if self.per_token else ratios).unbind(1)
        losses = self.of_margin(chosen - rejected)
        if self.language_weight:  # Its mean over the pairs is the mean over all chosen tokens.
            losses = losses - self.language_weight * sums[:, 0] / context.scratch["mean length"]
        note_rewards(context, self.beta * ratios)
        aux = outputs.get("aux_loss")
        return Loss(losses, aux=None if aux is None else aux.mean(1))

    def predict(self, outputs: Any, batch: Any, context: Context) -> Tensor:
        """The rewards of the chosen and the rejected answer."""
        return self.beta * (outputs["logprobs"].sum(-1) - context.kept["reference"])

    def metrics(self) -> Any:
        return reward_metrics()


def reward_metrics() -> dict[str, Any]:
    return {"rewards": {"chosen": Mean(), "rejected": Mean()}, "margin": Mean(), "accuracy": Mean()}


def note_rewards(context: Context, rewards: Tensor) -> None:
    """Update the `reward_metrics` with `rewards` [pairs, 2]."""
    metrics, (chosen, rejected) = context.metrics, torch.unbind(rewards.detach(), 1)
    metrics["rewards"]["chosen"].update(chosen)
    metrics["rewards"]["rejected"].update(rejected)
    metrics["margin"].update(chosen - rejected)
    metrics["accuracy"].update(chosen > rejected)
