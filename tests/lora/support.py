"""Small sources and rows for the tests of adapters, and their losses in plain Transformers or PEFT."""

import torch

from meshwright.data.tokenizers.bytes import ByteTokenizer
from tests.reference import row_loss, saved_model
from tests.support import DENSE, SPARSE, tiny_job, uneven_rows

SHORT = {"num_hidden_layers": 2}
WIDE = SHORT | {"hidden_size": 72, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32}
MODELS = {
    "tied": DENSE | SHORT,
    "untied": DENSE | SHORT | {"tie_word_embeddings": False},
    "gemma": DENSE | SHORT | {"model_type": "gemma2", "pad_token_id": None},  # It scales its embeddings.
    "gpt2": {"model_type": "gpt2", "vocab_size": 257, "n_embd": 24, "n_layer": 2, "n_head": 2},
    "experts": SPARSE | SHORT | {"num_experts": 4},
    "gpt_oss": DENSE
    | SHORT
    | {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2}
    | {"hidden_size": 64, "intermediate_size": 32, "tie_word_embeddings": False},
    "wide": DENSE | WIDE,
    "wide experts": SPARSE | WIDE | {"num_experts": 4, "moe_intermediate_size": 80},
}
HELD_OUT = uneven_rows(23, seed=1)


def source(folder, name, **keys):
    saved_model(folder / "source", MODELS[name] | keys)
    ByteTokenizer().save(folder / "source")
    return str(folder / "source")


def job(folder, source, **sections):
    base = tiny_job(folder / "run", model={"source": source, "config": {}, "balancing": "none"})
    return base.replace(train={"steps": 3}, optimizer={"lr": 0.02}).replace(**sections)


@torch.no_grad()
def held_out_loss(model, rows=HELD_OUT):
    sums, counts, _ = zip(*(row_loss(model.eval(), row) for row in rows), strict=True)
    return float(sum(sums) / sum(counts))
