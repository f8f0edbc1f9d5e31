"""The built-in task: predict the next token."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from meshwright.data.read.rows import IGNORE
from meshwright.errors import InputError
from meshwright.models.language.padding import require_padding_last
from meshwright.runtime.transfer import upload
from meshwright.tasks.task import Context, Loss, Task

_KEYS = ("input_ids", "position_ids", "attention_mask", "targets")


class LanguageTask(Task):
    """Next-token prediction, weighted by the supervised tokens.

    A batch has `input_ids`, and optionally `position_ids`, `attention_mask`, and either `targets` (what each
    position must predict) or Transformers' `labels`.
    """

    def inputs(self, batch: Any, context: Context) -> dict[str, Any]:
        # Arrays stay on the host, where the model works out which tokens to compute; FSDP would move tensors.
        if not isinstance(context.host, dict) or "input_ids" not in context.host:
            raise InputError("The built-in task needs samples that are dicts with input_ids; or give a task.")
        inputs = {key: context.host[key].numpy().copy() for key in _KEYS if key in context.host}
        mask = inputs.setdefault("attention_mask", inputs["input_ids"] * 0 + 1)
        mask[context.real_rows :] = 0
        if "targets" not in inputs:
            labels = context.host["labels" if "labels" in context.host else "input_ids"].numpy()
            ignored = mask == 0
            if "position_ids" in inputs:
                ignored = ignored | (inputs["position_ids"] == 0)
            inputs["targets"] = targets = labels * 0 + IGNORE
            targets[..., :-1] = labels[..., 1:]
            targets[..., :-1][ignored[..., 1:]] = IGNORE
        inputs["targets"][mask == 0] = IGNORE
        context.scratch["has_target"] = inputs["targets"] != IGNORE
        context.scratch["supervised"] = context.scratch["has_target"].sum(-1)
        return inputs | {"output": "logprobs"} if context.mode == "predict" else inputs

    def loss(self, outputs: Any, batch: Any, context: Context) -> Loss:
        supervised = context.scratch["supervised"]
        weight = int(supervised.sum())
        aux = outputs.get("aux_loss")
        if aux is not None:
            aux = aux @ upload(torch.from_numpy(supervised), aux.device).float() / max(weight, 1)
        terms = outputs.get("loss_by_token")
        terms = None if terms is None else (terms, torch.from_numpy(context.scratch["has_target"]))
        return Loss(outputs["loss_sum"] / max(weight, 1), weight, aux, terms)

    def predict(self, outputs: Any, batch: Any, context: Context) -> Any:
        """Each position's log-probability of its target."""
        return outputs["logprobs"]


class LogitsTask(LanguageTask):
    """The built-in task for a user's own causal model, which maps `input_ids` to logits."""

    def inputs(self, batch: Any, context: Context) -> Any:
        inputs = super().inputs(batch, context)
        require_padding_last(inputs["attention_mask"])
        context.scratch["targets"] = torch.from_numpy(inputs["targets"]).long()
        return batch["input_ids"].long()

    def loss(self, outputs: Any, batch: Any, context: Context) -> Loss:
        losses = -self.predict(outputs, batch, context)
        return super().loss({"loss_sum": losses.sum(), "loss_by_token": losses}, batch, context)

    def predict(self, outputs: Any, batch: Any, context: Context) -> Any:
        logits = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
        targets = upload(context.scratch["targets"], context.runtime.device)
        if not isinstance(logits, torch.Tensor) or logits.shape[:-1] != targets.shape:
            raise InputError("Without a task, the model must return logits [rows, positions, vocabulary].")
        losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        return -losses.view_as(targets)
