"""The released runs, and what is asked of each. Both the release and today's code run this file."""

import hashlib
import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import meshwright as mw
from meshwright.tools.generate import Sampling, generate

HOME = "/tmp/meshwright-released"  # Where the runs were made, which their absolute paths record.
SAVED, CONTINUED = 3, 6

LLAMA = {
    "model_type": "llama",
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,
    "tie_word_embeddings": True,
}
EXPERTS = LLAMA | {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 4,
    "mlp_only_layers": [0],
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
}
GPT2 = {"model_type": "gpt2", "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 32}
GPT2 |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}

# Each run's ranks and sections. LoRA's base is the export of `dense`.
JOBS = {
    "dense": (2, {"model": {"config": LLAMA}, "optimizer": {"groups": [{"match": "*norm*", "lr": 0.02}]}}),
    "experts": (2, {"model": {"config": EXPERTS}, "optimizer": {"name": "muon"}, "distributed": {"ep": 2}}),
    "lora": (1, {"model": {"source": f"{HOME}/base"}, "lora": {"rank": 2, "targets": ["v_proj", "q_proj"]}}),
    "gpt2": (1, {"model": {"config": GPT2}}),
    "llama-in-transformers": (1, {"model": {"config": LLAMA, "implementation": "transformers"}}),
}


def resume(run, **sections):
    """Continue a run in one process, and return the loss and the gradient's norm of each new step."""
    config = mw.load_config(run / "config.toml").replace(
        train={"stop_at": CONTINUED}, distributed={"ep": 1, "device": "cpu"}
    )
    with mw.Trainer(config.replace(**sections)) as trainer:
        trainer.fit()
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [line[key] for line in lines[SAVED:] for key in ("loss", "grad_norm")]


def sample(run):
    return generate(run, "The mill", Sampling(max_tokens=8, temperature=1), device="cpu")


def digests(export):
    tensors = {name: t for path in export.glob("*.safetensors") for name, t in load_file(path).items()}
    return {name: digest(tensor) for name, tensor in sorted(tensors.items())}


def digest(tensor):
    return f"{list(tensor.shape)} {hashlib.sha256(tensor.numpy().tobytes()).hexdigest()[:12]}"


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def points():
    inputs = torch.arange(120.0).view(24, 5).sin()
    return inputs, inputs[:, :3].argmax(1)


def own_loop(run, last_step):
    """A hand-written loop. Returns the state that it resumed with, and the loss of each step that it took."""
    with mw.setup_distributed({"distributed": {"device": "cpu"}}) as runtime:
        model = runtime.wrap_model(small_model())
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        state, losses = runtime.load_checkpoint(run, model, optimizer), []
        inputs, labels = points()
        for rows in runtime.sampler(inputs, 8, last_step, start=state["step"] if state else 0):
            loss = F.cross_entropy(model(inputs[rows]), labels[rows])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(runtime.all_reduce(loss.item()))
        runtime.save_checkpoint(run, last_step, model, optimizer, state={"note": ("kept", 1.5)})
    return state, losses


if __name__ == "__main__":
    own_loop(Path(sys.argv[1]), SAVED)
