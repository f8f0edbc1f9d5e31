"""Sampling text from a checkpoint, in one process, with a key/value cache."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.checkpoint.store import find_checkpoint
from meshwright.config import Config
from meshwright.errors import InputError
from meshwright.job.build import build_model, without_masters
from meshwright.job.fill import fill_model, read_weights
from meshwright.job.stored import reopen
from meshwright.runtime.session import start_runtime


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 200
    temperature: float = 0.8
    """0 always takes the likeliest token."""
    top_k: int = 50
    """0 considers every token."""
    seed: int = 0


def generate(
    path: str | Path,
    prompt: str,
    sampling: Sampling,
    chat: bool = False,
    device: str = "auto",
    source: str | None = None,
) -> str:
    """What the model of a run or a checkpoint writes after `prompt`."""
    checkpoint = find_checkpoint(path)
    resolved = reopen(path, checkpoint, source, train={"compile": False, "recompute": "none", "float8": None})
    if resolved.language and resolved.language.options.scores:
        raise InputError(f"{path} holds a reward model, which gives scores and cannot write text.")
    if (tokenizer := resolved.tokenizer) is None:
        raise InputError(f"{path} was trained without a tokenizer, so it cannot read a prompt.")
    config = without_masters(resolved.config)
    with start_runtime(Config().replace(distributed={"device": device})) as runtime:
        model = build_model(replace(resolved, config=config), runtime)
        fill_model(model, config.train.seed, runtime, read_weights(model, checkpoint, exact=True))
        # With no prompt, start where a document has just ended.
        options = config.data.chat_template_kwargs
        ids = tokenizer.encode_prompt(prompt, chat, options) or list(tokenizer.stop_ids[:1])
        if not ids:
            raise InputError("The prompt is empty, and the tokenizer has no token to start from.")
        if most := resolved.language and resolved.language.max_positions:
            if len(ids) >= most:
                raise InputError(
                    f"The prompt's {len(ids)} tokens leave none of the model's {most} positions."
                )
            sampling = replace(sampling, max_tokens=min(sampling.max_tokens, most - len(ids)))
        start = torch.tensor(ids, device=runtime.device)
        tokens = sample(model.stages[0].eval(), start, sampling, tokenizer.vocab_size)
        new = list(takewhile(lambda token: token not in tokenizer.stop_ids, tokens))
    # Decoded together, since some tokenizers drop the space that a first token begins with.
    before, text = tokenizer.decode(ids), tokenizer.decode([*ids, *new])
    return text.removeprefix(before) if text.startswith(before) else tokenizer.decode(new)


@torch.no_grad()
def sample(module: nn.Module, ids: Tensor, sampling: Sampling, vocabulary: int) -> Iterator[int]:
    next_logits: Callable[[Tensor, list[Any]], Tensor] | None = getattr(module, "next_logits", None)
    if next_logits is None:
        raise InputError(f"{type(module).__name__} cannot generate: it has no next_logits(ids, cache).")
    generator, cache = torch.Generator().manual_seed(sampling.seed), list[Any]()
    for _ in range(sampling.max_tokens):
        logits = next_logits(ids, cache)[:vocabulary].double().cpu()
        best, candidates = logits.topk(min(sampling.top_k or len(logits), len(logits)))
        pick = 0
        if sampling.temperature > 0:
            chances = ((best - best[0]) / sampling.temperature).softmax(0)
            pick = int(torch.multinomial(chances, 1, generator=generator))
        yield (token := int(candidates[pick]))
        ids = ids.new_tensor([token])
