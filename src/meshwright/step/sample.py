"""Generating text in the job's own layout. Each token takes one forward pass over the whole text so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright.config.batches import plan_batches
from meshwright.config.samples import Sampling
from meshwright.data.tokenizers.base import Tokenizer
from meshwright.errors import InputError
from meshwright.job.resolve import Resolved
from meshwright.job.tokens import ends_in_common
from meshwright.step.engine import Engine
from meshwright.step.task_calls import reports_loss


@dataclass
class Draft:
    """A prompt, and what has been written after it."""

    prompt: list[int]
    room: int
    stops: set[int]
    written: list[int]

    def add(self, token: int) -> None:
        self.room = 0 if token in self.stops else self.room - 1
        self.written += [] if token in self.stops else [token]

    def text(self, tokenizer: Tokenizer) -> str:
        """Decoded with the prompt, since some tokenizers drop the space that a first token begins with."""
        before, whole = tokenizer.decode(self.prompt), tokenizer.decode(self.prompt + self.written)
        return whole.removeprefix(before) if whole.startswith(before) else tokenizer.decode(self.written)


def start_drafts(resolved: Resolved, prompts: Sequence[str], sampling: Sampling) -> list[Draft]:
    """Encode the prompts as training would. This also refuses a job that cannot write."""
    tokenizer, language, data = resolved.tokenizer, resolved.language, resolved.config.data
    if language and language.options.scores:
        raise InputError("This is a reward model, which gives scores and cannot write text.")
    if tokenizer is None:
        raise InputError("The job has no tokenizer, so it cannot read a prompt.")
    chat = data.chat and tokenizer.has_chat_template if sampling.chat is None else sampling.chat
    most, drafts = language and language.max_positions, []
    settings = (
        language.source.config | language.source.generation_config() if language and language.source else {}
    )
    stops = {*tokenizer.stop_ids, *ends_in_common(resolved.config, tokenizer, settings.get("eos_token_id"))}
    for prompt in prompts:
        if not isinstance(prompt, str):
            raise InputError(f"A prompt must be text, not {type(prompt).__name__}.")
        # With no prompt, start where a document has just ended.
        ids = tokenizer.encode_prompt(prompt, chat, data.chat_template_kwargs) or list(tokenizer.stop_ids[:1])
        if not ids:
            raise InputError("The prompt is empty, and the tokenizer has no token to start from.")
        if most and len(ids) >= most:
            raise InputError(f"The prompt's {len(ids)} tokens leave none of the model's {most} positions.")
        room = min(sampling.max_tokens, most - len(ids)) if most else sampling.max_tokens
        drafts.append(Draft(ids, room, stops, []))
    return drafts


def check_can_sample(resolved: Resolved) -> None:
    if resolved.language is None:
        raise InputError("Generating in the job's layout needs a [model], and not a model of your own.")


def choose_token(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    logits = logits.double().cpu()
    best, candidates = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    if sampling.temperature == 0 or not best[0].isfinite():  # A run that has diverged must not end here.
        return int(candidates[0])
    chances = ((best - best[0]) / sampling.temperature).softmax(0)
    return int(candidates[torch.multinomial(chances, 1, generator=generator)])


def sample(
    engine: Engine,
    prompts: Sequence[str],
    sampling: Sampling,
    seed: int,
    interrupts: Callable[[], bool] = lambda: False,
) -> list[str] | None:
    """The text after each prompt, on every rank. It is a collective call, and None if it is interrupted."""
    runtime, tokenizer = engine.runtime, engine.resolved.tokenizer
    drafts = start_drafts(engine.resolved, prompts, sampling)
    check_can_sample(engine.resolved)
    assert tokenizer is not None
    generators = [torch.Generator().manual_seed((seed + index) % 2**63) for index in range(len(drafts))]
    # Every rank deals the same way throughout, so that a prompt's generator stays on one rank.
    plan = plan_batches(max(len(drafts), 1), engine.config.train.micro_batch_size, runtime.layout)
    dealt = plan.deal(len(drafts), runtime.mesh.dp.rank)
    # Compiled graphs are left as they are, since new shapes would change how later ones are compiled.
    with torch.compiler.set_stance("force_eager"):
        while any(draft.room for draft in drafts):
            if interrupts():
                return None
            parts = [[index for index in part if drafts[index].room] for part in dealt]
            logits = _last_logits(engine, [[drafts[index] for index in part] for part in parts])
            mine = {
                index: choose_token(row[: tokenizer.vocab_size], sampling, generators[index])
                for part, rows in zip(parts, logits, strict=False)
                for index, row in zip(part, rows, strict=False)
            }
            for index, token in (
                entry for rank in runtime.all_gather_objects(mine) for entry in rank.items()
            ):
                drafts[index].add(token)
    return [draft.text(tokenizer) for draft in drafts]


def _last_logits(engine: Engine, micro_batches: list[list[Draft]]) -> list[Tensor]:
    """The logits after each text, on the one rank of each replica that reports. The others get none."""
    model, runtime, inputs, found = engine.model, engine.runtime, [], []
    for drafts in micro_batches:
        texts = [draft.prompt + draft.written for draft in drafts]
        ids, mask = np.zeros((2, max(len(texts), 1), max(map(len, texts), default=1)), np.int64)
        for row, text in enumerate(texts):
            ids[row, : len(text)], mask[row, : len(text)] = text, 1
        rows = {"input_ids": ids, "attention_mask": mask, "output": "last_logits"}
        inputs.append(model.provider.prepare_inputs(rows, runtime))

    def run(stage: int, index: int, carried: tuple[Tensor, ...]) -> Any:
        outputs = model.stages[stage](*carried, **inputs[index])
        if stage == runtime.layout.stage_count - 1 and reports_loss(runtime):
            found.append(outputs["last_logits"])
        return outputs

    engine.executor.forward(run, len(inputs))
    return found
