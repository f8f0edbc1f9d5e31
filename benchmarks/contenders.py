"""One contender on one workload, in a process of its own. Prints its seconds a step and its peak memory."""

import json
import os
import resource
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.workloads import WORKLOADS, job_of


class Clock:
    """Ends the process after the timed steps, so that no contender pays for saving."""

    def __init__(self, workload):
        self.workload, self.times = workload, []

    def tick(self):
        self.times.append(time.perf_counter())
        if len(self.times) == self.workload.warmup + self.workload.steps:
            seconds = (self.times[-1] - self.times[self.workload.warmup - 1]) / self.workload.steps
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            print("\nRESULT", json.dumps({"seconds": seconds, "memory": memory}), flush=True)
            time.sleep(0.5)  # The other rank's last collective.
            os._exit(0)


def ours(workload, rows_file, folder, clock, **train):
    import meshwright

    class Tick(meshwright.Callback):
        def on_step(self, trainer, metrics):
            clock.tick()

    job = job_of(workload, rows_file, folder)
    job["train"] |= train
    meshwright.Trainer(job, callbacks=[Tick()]).fit()


def _model(workload):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if workload.source:
        return AutoModelForCausalLM.from_pretrained(workload.source, dtype=torch.float32, use_cache=False)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**workload.config, use_cache=False))


def _rows(rows_file):
    return [json.loads(line) for line in Path(rows_file).read_text().splitlines()]


def _arguments(workload, folder, clock):
    from transformers import TrainerCallback

    class Tick(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            clock.tick()

    return [Tick()], {
        "output_dir": folder,
        "per_device_train_batch_size": workload.rows // int(os.environ.get("WORLD_SIZE", 1)),
        "max_steps": workload.warmup + workload.steps,
        "learning_rate": 1e-4,
        "weight_decay": 0.1,
        "optim": "adamw_torch_fused",
        "train_sampling_strategy": "sequential",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def trainer(workload, rows_file, folder, clock, **options):
    from transformers import Trainer, TrainingArguments

    callbacks, arguments = _arguments(workload, folder, clock)
    rows = [row | {"labels": row["input_ids"]} for row in _rows(rows_file)]
    arguments = TrainingArguments(**arguments, **options)
    Trainer(_model(workload), arguments, train_dataset=rows, callbacks=callbacks).train()


def fsdp_loop(workload, rows_file, folder, clock):
    import torch
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    mesh, model = torch.distributed.init_device_mesh("cpu", (2,)), _model(workload).train()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for batch in torch.tensor([row["input_ids"] for row in _rows(rows_file)]).split(workload.rows):
        ids = batch.chunk(2)[mesh.get_rank()]
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.tick()


def trl(workload, rows_file, folder, clock, **options):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    callbacks, arguments = _arguments(workload, folder, clock)
    roles = {"prompt": "user", "completion": "assistant"}
    rows = [{key: [{"role": roles[key], "content": row[key]}] for key in roles} for row in _rows(rows_file)]
    SFTTrainer(
        _model(workload),
        SFTConfig(**arguments, **{"max_length": workload.length, **options}),
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        callbacks=callbacks,
    ).train()


def trl_dpo(workload, rows_file, folder, clock, rows_at_once=None, **options):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    callbacks, arguments = _arguments(workload, folder, clock)
    if rows_at_once:
        options["per_device_train_batch_size"] = rows_at_once
        options["gradient_accumulation_steps"] = workload.rows // rows_at_once
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{key: [{"role": roles[key], "content": row[key]}] for key in roles} for row in _rows(rows_file)]
    DPOTrainer(
        _model(workload),
        args=DPOConfig(**arguments | options, max_length=workload.length),
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        callbacks=callbacks,
    ).train()


# Each with its ranks, which share the cores.
CONTENDERS = {
    "meshwright": (ours, 1),
    "meshwright, compiled": (partial(ours, compile=True), 1),
    "Trainer": (trainer, 1),
    "Trainer, compiled": (partial(trainer, torch_compile=True), 1),
    "Trainer, 2 ranks": (partial(trainer, ddp_backend="gloo", ddp_find_unused_parameters=False), 2),
    "FSDP2 loop, 2 ranks": (fsdp_loop, 2),
    "TRL, padded": (trl, 1),
    "TRL, padding-free": (partial(trl, padding_free=True, max_length=None), 1),
    "TRL's DPO": (trl_dpo, 1),
    "TRL's DPO, a pair at a time": (partial(trl_dpo, rows_at_once=1), 1),
    "meshwright, a pair at a time": (partial(ours, micro_batch_size=1), 1),
}

if __name__ == "__main__":
    name, contender, rows_file = sys.argv[1:]
    folder = tempfile.mkdtemp(dir=Path(rows_file).parent)
    CONTENDERS[contender][0](WORKLOADS[name], rows_file, folder, Clock(WORKLOADS[name]))
