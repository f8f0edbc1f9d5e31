"""Small random Transformers models, and jobs that start from them."""

import json

import numpy as np
import torch
import transformers

from meshwright.config import Config
from meshwright.config.explain import validate
from meshwright.tasks.task import Task
from meshwright.train.trainer import Trainer

SIZES = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 5},
    "qwen2": WINDOWS,
    "qwen3": {**WINDOWS, "head_dim": 12},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "mlp_only_layers": [0],
    },
    "mixtral": {"num_local_experts": 4, "sliding_window": 5},
}
GPT2 = {"vocab_size": 260, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}
GPT2 |= {"initializer_range": 0.2, "bos_token_id": 256, "eos_token_id": 256}
IDS = torch.from_numpy(np.random.default_rng(0).integers(3, 256, (4, 16)))


def save_model(folder, model_type="llama", dtype=torch.float32, seed=0, **keys):
    """Norms and biases are random too, so that none of them can be lost unseen."""
    torch.manual_seed(seed)
    usual = GPT2 if model_type == "gpt2" else SIZES | FAMILIES.get(model_type, {})
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **(usual | keys))
    )
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.1 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder, max_shard_size="40KB")
    return folder


def edit_config(folder, without=(), **keys):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if k not in without} | keys)
    )


def load_model(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model.eval()


@torch.no_grad()
def log_probs(model):
    """Of each next token of `IDS`, from Transformers or PEFT."""
    return model(input_ids=IDS).logits[:, :-1].log_softmax(-1).gather(-1, IDS[:, 1:, None])[..., 0]


class Logits(Task):
    def inputs(self, batch, context):
        return {"input_ids": batch["input_ids"]}

    def predict(self, outputs, batch, context):
        return outputs["logits"]


def logits(config):
    """Of `IDS`, from the job's model as it starts."""
    with Trainer(config, task=Logits()) as trainer:
        return torch.stack(trainer.predict([{"input_ids": row} for row in IDS]))


def job(folder, source, **sections):
    """Two steps on the rows of `IDS`, which are also the held-out set."""
    rows = folder / "rows.jsonl"
    if not rows.exists():
        rows.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in IDS.tolist()))
    data = {
        "train": str(rows),
        "eval": str(rows),
        "seq_len": 16,
        "pack": False,
        "cache_dir": str(folder / "cache"),
    }
    usual = {
        "run": {"dir": str(folder / "run")},
        "model": {"source": source and str(source)},
        "data": data,
        "train": {"steps": 2, "global_batch_size": 4, "micro_batch_size": 2, "compile": False},
        "optimizer": {"lr": 1e-2},
        "distributed": {"device": "cpu"},
    }
    return validate(Config, {name: usual.get(name, {}) | sections.get(name, {}) for name in usual | sections})
