"""One contender on one GPU workload, in a process of its own. It prints a line after each step."""

import argparse
import json
import os
import time
from functools import partial
from pathlib import Path

from benchmarks.gpu_workloads import STEPS, WORKLOADS

MARK = "STEP "
LEARNING_RATE = 1e-4


class Clock:
    """Ends the process after the last step, so that no contender pays for saving."""

    def __init__(self):
        self.steps = 0

    def tick(self):
        import torch

        torch.cuda.synchronize()
        step = {"time": time.perf_counter(), "peak_bytes": torch.cuda.max_memory_allocated()}
        print(f"\n{MARK}{json.dumps(step)}", flush=True)
        self.steps += 1
        if self.steps == STEPS:
            os._exit(0)


def random_rows(workload):
    """Every contender gets these full rows, with a step to spare."""
    import torch

    shape = (STEPS + 1) * workload.rows, workload.length
    return torch.randint(workload.config["vocab_size"], shape, generator=torch.Generator().manual_seed(0))


def job_of(workload, rows_file, folder):
    """The sections of a meshwright job. In full, the weights and Adam's moments are bfloat16."""
    rank = workload.lora_rank
    return {
        "run": {"dir": str(folder / "run")},
        "model": {"config": workload.config},
        "data": {
            "train": str(rows_file),
            "seq_len": workload.length,
            "pack": False,
            "cache_dir": str(folder / "cache"),
        },
        "train": {
            "steps": STEPS + 1,
            "global_batch_size": workload.rows,
            "micro_batch_size": workload.micro_batch,
        },
        "optimizer": {"lr": LEARNING_RATE, "fp32_main_params": rank is not None},
        "checkpoint": {"every": 0},
        "distributed": {"device": "cuda", "param_dtype": "bfloat16"},
        **({"lora": {"rank": rank, "alpha": 2 * rank}} if rank else {}),
    }


def ours(workload, folder, clock, **train):
    import meshwright

    class Tick(meshwright.Callback):
        def on_step(self, trainer, metrics):
            if metrics.get("skipped"):
                raise RuntimeError("A step was skipped, so its time says nothing.")
            clock.tick()

    rows_file = folder / "rows.jsonl"
    rows_file.write_text("".join(json.dumps({"input_ids": r}) + "\n" for r in random_rows(workload).tolist()))
    job = job_of(workload, rows_file, folder)
    job["train"] |= train
    meshwright.Trainer(job, callbacks=[Tick()]).fit()


def trainer(workload, folder, clock, **options):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    class Tick(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            clock.tick()

    config = AutoConfig.for_model(**workload.config, use_cache=False)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    if rank := workload.lora_rank:
        from peft import LoraConfig, get_peft_model

        adapters = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model = get_peft_model(model, adapters)
    arguments = TrainingArguments(
        output_dir=str(folder),
        per_device_train_batch_size=workload.trainer_micro_batch,
        gradient_accumulation_steps=workload.rows // workload.trainer_micro_batch,
        max_steps=STEPS + 1,
        learning_rate=LEARNING_RATE,
        weight_decay=0.1,
        optim="adamw_torch_fused",
        bf16=rank is not None,  # Only the adapters are float32. Without them autocast would just add casts.
        logging_nan_inf_filter=False,  # It reads the device after each micro-batch.
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    rows = [{"input_ids": row, "labels": row} for row in random_rows(workload)]
    Trainer(model, arguments, train_dataset=rows, callbacks=[Tick()]).train()


CONTENDERS = {
    "meshwright": ours,
    "Trainer": trainer,
    "meshwright-float8": partial(ours, float8="tensorwise"),
    "Trainer-compiled": partial(trainer, torch_compile=True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rehearse", action="store_true")
    given = parser.parse_args()
    workload = WORKLOADS[given.workload]
    CONTENDERS[given.contender](workload.tiny() if given.rehearse else workload, given.folder, Clock())


if __name__ == "__main__":
    main()
