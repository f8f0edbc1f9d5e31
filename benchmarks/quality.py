"""What is learned, on the bytes of a real text with its last tenth held out. Nothing here is timed."""

import argparse
import contextlib
import io
import statistics
import tempfile
from pathlib import Path

from meshwright import Config, Trainer
from meshwright.launch.local import launch
from meshwright.observe.history import read_history

DENSE = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 344,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}
SPARSE = DENSE | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,
    "num_key_value_heads": 4,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.01,
}


def fit(config):
    with contextlib.redirect_stdout(io.StringIO()), Trainer(config) as trainer:
        trainer.fit()


def run(text, ranks=1, **sections):
    with tempfile.TemporaryDirectory() as folder:
        config = Config().replace(
            run={"dir": folder},
            model={"config": DENSE},
            data={"train": text, "eval_fraction": 0.1, "tokenizer": "bytes", "seq_len": 64},
            train={"steps": 2000, "global_batch_size": 12, "micro_batch_size": 12, "eval_every": 200},
            optimizer={"lr": 1e-3},
            checkpoint={"every": 0},
            distributed={"device": "cpu"},
        )
        config = config.replace(**sections)
        fit(config) if ranks == 1 else launch(fit, ranks, config)
        return list(read_history(Path(folder)))


def optimizers(text):
    curves = {name: run(text, optimizer={"name": name}) for name in ("adamw", "muon")}
    print("| Step | AdamW | Muon |\n|--:|--:|--:|")
    for adamw, muon in zip(*curves.values(), strict=True):
        if "eval/loss" in adamw:
            print(f"| {adamw['step']} | {adamw['eval/loss']:.3f} | {muon['eval/loss']:.3f} |")


def balancing(text):
    print("| Balancing | Busiest expert | Spread | Held-out loss |\n|---|--:|--:|--:|")
    for kind in ("none", "aux_loss", "bias"):
        lines = run(text, model={"config": SPARSE, "balancing": kind}, train={"steps": 400, "eval_every": 0})
        most, spread = (
            statistics.mean(x[f"experts/{key}"] for x in lines[-50:]) for key in ("max_load", "load_spread")
        )
        print(f"| {kind} | {most:.2f} | {spread:.2f} | {lines[-1]['eval/loss']:.3f} |")


def drift(text):
    print(
        "| dtype | Layout | Loss, steps 1-10 | Norm, steps 1-10 | Loss, steps 1-100 |\n|---|---|--:|--:|--:|"
    )
    for dtype in ("float32", "bfloat16"):
        sections = {"train": {"stop_at": 100}}
        alone = run(text, distributed={"param_dtype": dtype}, **sections)
        for name in ("dp_shard", "tp"):
            spread = run(text, 2, distributed={"param_dtype": dtype, name: 2}, **sections)
            worst = [
                max(abs(a[key] / b[key] - 1) for a, b in zip(spread[:steps], alone, strict=False))
                for key, steps in (("loss", 10), ("grad_norm", 10), ("loss", 100))
            ]
            print(f"| {dtype} | {name} 2 |", " | ".join(f"{value:.0e}" for value in worst), "|")


def main():
    studies = {study.__name__: study for study in (optimizers, balancing, drift)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a text file, such as Tiny Shakespeare")
    parser.add_argument("studies", nargs="*", help=f"any of {', '.join(studies)}; default: all")
    arguments = parser.parse_args()
    for name in arguments.studies or studies:
        studies[name](arguments.text)
        print(flush=True)


if __name__ == "__main__":
    main()
