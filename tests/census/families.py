"""The families that people train now: all dimensions at once, a degree of 4, a resume and the exports.

python -m tests.census.families [NAME ...]
"""

import functools
import logging
import sys
import tempfile
from pathlib import Path

import peft
import pytest
import torch
import transformers

from meshwright.config import DistributedConfig
from meshwright.export.run import export_run
from meshwright.launch.local import launch
from meshwright.observe.history import read_history
from meshwright.runtime.session import start_runtime
from meshwright.train.trainer import Trainer
from tests.census import judge
from tests.census.configs import tiny_keys
from tests.support import curve, train

GEMMA_4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
# The changes to each type's defaults, and its `model.balancing` if it has experts.
FAMILIES = {
    "gemma3": ({}, None),
    "gemma4_text": (GEMMA_4_EXPERTS, "aux_loss"),
    "gpt_oss": ({}, "aux_loss"),
    "deepseek_v3": ({}, "bias"),
    "glm4_moe": ({"num_attention_heads": 16}, "bias"),
    "qwen3_5_text": ({}, None),
    "qwen3_5_moe_text": ({}, "aux_loss"),
    "phi3": ({}, None),
    "olmo3": ({}, None),
    "smollm3": ({}, None),
    "nemotron_h": ({}, "bias"),
    "gpt2": ({}, None),
}
AT_ONCE = [({"tp": 2, "pp": 2, "cp": 2, "ep": 4}, "selective")]
BY_FOUR = [({"tp": 4}, "full"), ({"cp": 4}, "none"), ({"pp": 4}, "none"), ({"ep": 4}, "full")]


def save_family(name, folder):
    """Its heads divide by 4 and its key heads do not, where the family groups them."""
    keys = tiny_keys(name, **FAMILIES[name][0])
    return judge.save_source(folder / name / "source", keys)


def fitted(layout, name):
    return layout if FAMILIES[name][1] else layout | {"ep": 1}


def judge_layouts(names, folder, cases):
    """On each rank: the verdict on each family in each layout and mode of recomputation."""
    transformers.logging.disable_progress_bar()
    logging.getLogger("meshwright").setLevel(logging.ERROR)
    verdicts = {}
    with start_runtime(DistributedConfig(device="cpu")):
        for name in names:
            source = folder / name / "source"
            gradients_of = functools.cache(functools.partial(judge.plain_gradients, source))
            for layout, recompute in cases:
                with start_runtime(DistributedConfig(device="cpu", **fitted(layout, name))) as runtime:
                    place, sections = runtime.layout.describe(), {"train": {"recompute": recompute}}
                    run = folder / name / f"{place} of {runtime.world_size}"
                    verdicts[name, place] = judge.judge(run, source, runtime, gradients_of, **sections)
    return verdicts


def job_of(name, folder, kind, has_lora):
    """A bias is not moved under LoRA, since an adapter has no place for it."""
    balancing = FAMILIES[name][1] if FAMILIES[name][1] and not has_lora else "aux_loss"
    sections = {"lora": {"rank": 2}} if has_lora else {}
    return judge.job(
        folder / name / f"{kind}-{has_lora}",
        folder / name / "source",
        model={"balancing": balancing},
        train={"epochs": None, "steps": 4},
        optimizer={"lr": 1e-3, "eps": 1e-4},  # Adam would blow up the rounding in a gradient of zero.
        schedule={"warmup_steps": 0},
        **sections,
    )


def train_in_two_layouts(jobs):
    """On each of four ranks."""
    logging.getLogger("meshwright").setLevel(logging.ERROR)
    with start_runtime(DistributedConfig(device="cpu")):
        for name, config in jobs:
            for layout, stop in (({"tp": 2, "pp": 2}, 2), ({"cp": 2, "ep": 4}, None)):
                with Trainer(
                    config.replace(distributed=fitted(layout, name), train={"stop_at": stop})
                ) as trainer:
                    assert trainer.fit().step == (stop or 4)


def assert_resumed_and_exported(name, folder, has_lora):
    """After `train_in_two_layouts`: it was the run of one process, and Transformers gets its loss."""
    run = Path(job_of(name, folder, "split", has_lora).run.dir)
    found, expected = list(read_history(run)), train(job_of(name, folder, "alone", has_lora))
    keys = ["loss", "grad_norm", *(key for key in ("aux_loss", "experts/max_load") if key in expected[0])]
    assert ("experts/max_load" in keys) == bool(FAMILIES[name][1])
    assert curve(found, *keys) == pytest.approx(curve(expected, *keys), rel=1e-3)
    models = [judge.load_plain(export_run(run, run / "whole", merge=has_lora))]
    if has_lora:
        base = judge.load_plain(folder / name / "source")
        models.append(peft.PeftModel.from_pretrained(base, export_run(run, run / "adapter")))
    with torch.no_grad():
        for model in models:
            assert judge.plain_loss(model).item() == pytest.approx(found[-1]["eval/loss"], rel=1e-5)
    assert found[-1]["eval/loss"] < found[0]["loss"] - 1e-3


def main(names):
    transformers.logging.disable_progress_bar()
    names, failed = names or list(FAMILIES), False
    with tempfile.TemporaryDirectory(prefix="meshwright-families-") as scratch:
        folder = Path(scratch)
        for name in names:
            save_family(name, folder)
        for nproc, cases in ((8, AT_ONCE), (4, BY_FOUR)):
            for (name, place), verdict in launch(judge_layouts, nproc, names, folder, cases)[0].items():
                print(f"{name}, {place}:", *verdict, flush=True)
                failed |= verdict[0] != "right"
        runs = [(name, has_lora) for name in names for has_lora in (False, True)]
        launch(train_in_two_layouts, 4, [(name, job_of(name, folder, "split", lora)) for name, lora in runs])
        for name, has_lora in runs:
            try:
                assert_resumed_and_exported(name, folder, has_lora)
                print(f"{name}, {'LoRA' if has_lora else 'all weights'}: resumes and exports", flush=True)
            except Exception as error:
                print(f"{name}, {'LoRA' if has_lora else 'all weights'}: {error!r}", flush=True)
                failed = True
    return int(failed)


if __name__ == "__main__":
    from tests.census import families  # The ranks find the functions under this name.

    sys.exit(families.main(sys.argv[1:]))
