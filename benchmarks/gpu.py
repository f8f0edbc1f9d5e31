"""`make bench-gpu`: Llama-3 8B at sequence 4,096 on all of this machine's GPUs, from random weights."""

import argparse
import contextlib
import io
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.workloads import SMALL, Workload, job_of, write_rows
from meshwright import Callback, Config, RunError, Trainer
from meshwright.launch.local import launch

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_theta": 500000.0,
}
CASES = {
    "LoRA": {"lora": {"rank": 8}},
    "full": {},
    "full, float8": {"train": {"float8": "tensorwise"}},
}
STEPS = 8


class Enough(Exception):
    """Leaves the run before its checkpoint, which would take longer than the steps."""


def fit(config):
    lines = []

    class Collect(Callback):
        def on_step(self, trainer, metrics):
            lines.append(metrics)
            if len(lines) == STEPS:
                raise Enough

    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(Enough),
        Trainer(config, callbacks=[Collect()]) as trainer,
    ):
        trainer.fit()
    return lines[3:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run a tiny model on the CPU instead")
    rehearse, gpus = parser.parse_args().rehearse, torch.cuda.device_count()
    if not (gpus or rehearse):
        sys.exit("There is no GPU.")
    ranks, device = (1, "cpu") if rehearse else (gpus, "cuda")
    workload = Workload(4 * ranks, 4096, STEPS, config=LLAMA_8B)
    workload = replace(workload, length=16, config=SMALL) if rehearse else workload
    # Float32 weights, gradients and Adam's moments take 16 bytes a parameter.
    is_tight = not rehearse and gpus * torch.cuda.get_device_properties(0).total_memory < 20 * 8e9
    print(
        f"{ranks} × {'CPU' if rehearse else torch.cuda.get_device_name(0)}; float32 weights: {not is_tight}\n"
    )
    print("| | Tokens/s a device | MFU | Peak memory |\n|---|--:|--:|--:|")
    for name, sections in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            write_rows(workload, rows := Path(folder, "rows.jsonl"))
            config = Config.model_validate(job_of(workload, rows, folder)).replace(
                train={"micro_batch_size": 1}, distributed={"device": device}
            )
            if is_tight and name != "LoRA":
                config = config.replace(optimizer={"fp32_main_params": False})
                if gpus * torch.cuda.get_device_properties(0).total_memory < 100e9:
                    config = config.replace(train={"recompute": "full"})
            try:
                lines = launch(fit, ranks, config.replace(**sections), device=device)[0]
            except RunError as error:
                print(f"| {name} | failed: {str(error).splitlines()[-1]} | | |")
                continue
        speed, mfu = (statistics.median(line[key] for line in lines) for key in ("tokens_per_s", "mfu"))
        print(
            f"| {name} | {speed / ranks:,.0f} | {mfu:.0%} | {lines[-1]['memory_bytes'] / 1e9:.1f} GB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
