"""What the post-training tasks and QLoRA learn from real weights and data. Nothing here is timed."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks.workloads import gsm8k_pairs
from meshwright import Config, Trainer
from meshwright.observe.history import read_history

INSTRUCT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
STUDENT = {
    "model_type": "llama",
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "tie_word_embeddings": True,
}


def fit(config):
    with Trainer(config) as trainer:
        trainer.fit()
        predictions = trainer.predict() if config.task.name == "reward" else None
    return [line for line in read_history(Path(config.run.dir)) if "eval/loss" in line], predictions


def job_on_pairs(gsm8k, folder, task, steps, held_out):
    pairs, size = gsm8k_pairs(gsm8k), 4
    for name, rows in (("train", pairs[: steps * size]), ("eval", pairs[-held_out:])):
        Path(folder, f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return pairs[-held_out:], Config().replace(
        run={"dir": f"{folder}/run"},
        model={"source": INSTRUCT},
        data={
            "train": f"{folder}/train.jsonl",
            "eval": f"{folder}/eval.jsonl",
            "cache_dir": f"{folder}/cache",
        },
        task={"name": task},
        lora={},
        train={"global_batch_size": size, "eval_every": 0},
        optimizer={"lr": 2e-4},
        checkpoint={"every": 0},
    )


def dpo(gsm8k, folder):
    (line,), _ = fit(job_on_pairs(gsm8k, folder, "dpo", steps=16, held_out=48)[1])
    return {key: line[f"eval/{key}"] for key in ("loss", "accuracy", "margin")}


def reward(gsm8k, folder):
    pairs, job = job_on_pairs(gsm8k, folder, "reward", steps=4, held_out=8)
    (line,), scores = fit(
        job.replace(export={"dir": (out := f"{folder}/export"), "merge": True, "dtype": "float32"})
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    conversations = [
        [{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair[key]}]
        for pair in pairs
        for key in ("chosen", "rejected")
    ]
    batch = tokenizer.apply_chat_template(conversations, padding=True, return_tensors="pt", return_dict=True)
    with torch.no_grad():
        found = transformers.AutoModelForSequenceClassification.from_pretrained(out)(**batch).logits[:, 0]
    largest = {
        "score": found.abs().max().item(),
        "difference": (found - torch.cat(scores)).abs().max().item(),
    }
    return {"accuracy": line["eval/accuracy"], "largest": largest}


def qlora(gsm8k, folder):
    job = Config().replace(
        model={"source": INSTRUCT},
        data={"train": gsm8k, "eval_fraction": 0.01, "cache_dir": f"{folder}/cache"},
        lora={},
        train={"steps": 12, "global_batch_size": 2, "eval_every": 0, "eval_at_start": True},
        optimizer={"lr": 1e-3},
        checkpoint={"every": 0},
    )
    runs = {
        name: fit(job.replace(run={"dir": f"{folder}/{name}"}, model={"quantize": name}))[0]
        for name in (None, "nf4")
    }
    return {name or "plain": [line["eval/loss"] for line in lines] for name, lines in runs.items()}


def distill(text, folder):
    tasks = {
        "alone": {"name": "language"},
        "distilled": {"name": "distill", "teacher": BASE},
        "both": {"name": "distill", "teacher": BASE, "language_weight": 1},
    }
    job = Config().replace(
        model={"config": STUDENT},
        data={
            "train": text,
            "eval_fraction": 0.01,
            "tokenizer": BASE,
            "seq_len": 64,
            "cache_dir": f"{folder}/cache",
        },
        train={"steps": 100, "global_batch_size": 4, "eval_every": 0},
        optimizer={"lr": 5e-3},
        checkpoint={"every": 0},
    )
    lines = {
        name: fit(job.replace(run={"dir": f"{folder}/{name}"}, task=task))[0][0]
        for name, task in tasks.items()
    }
    return {name: line.get("eval/language_loss", line["eval/loss"]) for name, line in lines.items()}


def main():
    studies = {study.__name__: study for study in (dpo, reward, qlora, distill)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("data", help="GSM8K's training rows as JSONL, or for distill a text file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print("RESULT", json.dumps(studies[arguments.study](arguments.data, folder)))


if __name__ == "__main__":
    main()
