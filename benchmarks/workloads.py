"""The workloads of the speed benchmarks. All are float32."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path

SMALL = {
    "model_type": "llama",
    "vocab_size": 8192,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "tie_word_embeddings": True,
}
EXPERTS = SMALL | {
    "model_type": "qwen3_moe",
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 384,
    "norm_topk_prob": True,
}
GEMMA_3 = SMALL | {
    "model_type": "gemma3_text",
    "sliding_window": 128,
    "layer_types": [*["sliding_attention"] * 3, "full_attention"],
}


@dataclass(frozen=True)
class Workload:
    rows: int
    length: int
    steps: int
    """Timed steps, after the warm-up."""
    warmup: int = 2
    config: dict = field(default_factory=dict)
    source: str | None = None
    lora: bool = False
    task: str = "language"


WORKLOADS = {
    "small": Workload(16, 256, 10, config=SMALL),
    "135m": Workload(4, 512, 2, warmup=1, source="HuggingFaceTB/SmolLM2-135M"),
    "experts": Workload(16, 256, 10, config=EXPERTS),
    "gemma3": Workload(16, 256, 10, config=GEMMA_3),
    "lora": Workload(8, 512, 4, warmup=1, source="HuggingFaceTB/SmolLM2-135M-Instruct", lora=True),
    "dpo": Workload(4, 512, 3, warmup=1, source="HuggingFaceTB/SmolLM2-135M-Instruct", lora=True, task="dpo"),
}


def gsm8k_pairs(path):
    """Each question's true answer, against the same with another final number."""
    draw, pairs = random.Random(0), []
    for row in map(json.loads, Path(path).read_text().splitlines()):
        steps, _, result = row["answer"].rpartition("#### ")
        wrong = int(result.replace(",", "")) + draw.choice([-1, 1]) * draw.randint(1, 9)
        pairs.append(
            {"prompt": row["question"], "chosen": row["answer"], "rejected": f"{steps}#### {abs(wrong)}"}
        )
    return [pair for pair in pairs if pair["chosen"] != pair["rejected"]]


def write_rows(workload, path, gsm8k=None):
    """Every contender reads these rows in this order: full rows of random ids, or GSM8K's first."""
    count = workload.rows * (workload.warmup + workload.steps + 1)
    if workload.task == "dpo":
        rows = gsm8k_pairs(gsm8k)[:count]
    elif workload.lora:
        pairs = map(json.loads, Path(gsm8k).read_text().splitlines()[:count])
        rows = [{"prompt": pair["question"], "completion": pair["answer"]} for pair in pairs]
    else:
        draw = random.Random(0)
        rows = [{"input_ids": draw.choices(range(8192), k=workload.length)} for _ in range(count)]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def job_of(workload, rows_file, folder):
    """The sections of a meshwright job. Its last step, which saves a checkpoint, is not timed."""
    return {
        "run": {"dir": str(Path(folder, "run"))},
        "model": {"source": workload.source, "config": workload.config},
        "data": {
            "train": str(rows_file),
            "seq_len": workload.length,
            "pack": False,
            "shuffle": False,
            "cache_dir": str(Path(folder, "cache")),
        },
        "task": {"name": workload.task},
        "train": {
            "steps": workload.warmup + workload.steps + 1,
            "global_batch_size": workload.rows,
            "micro_batch_size": workload.rows,
        },
        "optimizer": {"lr": 1e-4},
        "checkpoint": {"every": 0},
        "distributed": {"device": "cpu"},
        **({"lora": {"rank": 8, "alpha": 16}} if workload.lora else {}),
    }
