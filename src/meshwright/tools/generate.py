"""Sampling text in one process, with a key/value cache."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meshwright.checkpoint.store import find_checkpoint
from meshwright.config import Config
from meshwright.config.samples import Sampling
from meshwright.errors import InputError
from meshwright.job.build import build_model, without_masters
from meshwright.job.fill import fill_model, read_weights
from meshwright.job.resolve import resolve_model
from meshwright.job.stored import job_of_model, reopen
from meshwright.runtime.session import start_runtime
from meshwright.step.sample import choose_token, start_drafts


def generate(
    path: str | Path,
    prompt: str,
    sampling: Sampling,
    seed: int = 0,
    device: str = "auto",
    source: str | None = None,
) -> str:
    """What a model writes after `prompt`. `path` is a run, a checkpoint, a model's folder or an adapter's."""
    plain = {"compile": False, "recompute": "none", "float8": None}
    if job := job_of_model(path, source):
        checkpoint, resolved = None, resolve_model(job.replace(train=plain, data={"seq_len": 64}))
    else:
        resolved = reopen(path, checkpoint := find_checkpoint(path), source, train=plain)
    (draft,), tokenizer = start_drafts(resolved, [prompt], sampling), resolved.tokenizer
    assert tokenizer is not None
    config = without_masters(resolved.config)
    with start_runtime(Config().replace(distributed={"device": device})) as runtime, torch.no_grad():
        model = build_model(replace(resolved, config=config), runtime)
        fill_model(
            model, config.train.seed, runtime, read_weights(model, checkpoint, True) if checkpoint else ()
        )
        module = model.stages[0].eval()
        next_logits: Callable[[Tensor, list[Any]], Tensor] | None = getattr(module, "next_logits", None)
        if next_logits is None:
            raise InputError(f"{type(module).__name__} cannot generate: it has no next_logits(ids, cache).")
        generator, cache, ids = torch.Generator().manual_seed(seed), list[Any](), draft.prompt
        while draft.room:
            logits = next_logits(torch.tensor(ids, device=runtime.device), cache)
            ids = [choose_token(logits[: tokenizer.vocab_size], sampling, generator)]
            draft.add(ids[0])
    return draft.text(tokenizer)
