"""One model in one layout, as a job runs it, against plain Transformers on each document alone."""

import json
import random

import torch
import torch.nn.functional as F
import transformers

from meshwright.config import Config
from meshwright.errors import InputError
from meshwright.job.fill import fill_model
from meshwright.job.resolve import resolve
from meshwright.parallel.parameters import gradient_of
from meshwright.step.engine import Engine
from meshwright.train.check import check_layout
from tests.support import write_rows

SEQ_LEN, LENGTHS = 30, (30, 11, 17, 9, 14, 3)


def save_source(folder, keys, noise=0.05):
    """A model with its family's own initial weights, all of them perturbed."""
    torch.manual_seed(0)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(keys))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    for name, weight in model.float().state_dict().items():
        if name in dict(model.named_parameters()) or (weight.is_floating_point() and "bias" in name):
            weight += noise * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def load_plain(folder):
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def documents(seed=0):
    draw = random.Random(seed)
    return [[draw.randrange(10, 200) for _ in range(length)] for length in LENGTHS]


def plain_loss(model, seed=0):
    """The shortest document comes first, since dynamic RoPE remembers the longest so far."""
    total = 0
    for ids in map(torch.tensor, sorted(documents(seed), key=len)):
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        total += F.cross_entropy(logits, ids[1:], reduction="sum")
    return total / (sum(LENGTHS) - len(LENGTHS))


def plain_gradients(source, seed=0):
    model = load_plain(source)
    plain_loss(model, seed).backward()
    return {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in model.named_parameters()}


def job(folder, source, seed=0, **sections):
    """Each step takes all the documents, packed if the model allows."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = folder / f"rows-{seed}.jsonl"
    if not rows.exists():
        write_rows(rows, [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in documents(seed)])
    usual = {
        "run": {"dir": str(folder)},
        "model": {"source": str(source), "implementation": "transformers", "balancing": "none"},
        "data": {
            "train": str(rows),
            "eval": str(rows),
            "seq_len": SEQ_LEN,
            "cache_dir": str(folder / "cache"),
        },
        "train": {"epochs": 1, "global_batch_size": len(LENGTHS), "micro_batch_size": 2},
        "distributed": {"device": "cpu", "timeout_sec": 60},
    }
    return Config().replace(**usual).replace(**sections)


def worst_error(resolved, runtime, expected):
    """The largest relative error of any rank's gradients, and its tensor. A collective call."""
    engine = Engine(resolved, runtime)
    fill_model(engine.model, 0, runtime)
    (batch,) = engine.batches(1)
    scale = engine.compute_gradients(batch).scale
    # A gradient that is nearly zero is mostly rounding, so it is measured against a share of the whole.
    floor = 1e-3 * torch.stack([gradient.norm() for gradient in expected.values()]).norm()
    errors = [(0.0, "")]
    for shard in engine.model.weights.trainable:
        error = ((gradient_of(shard) * scale).cpu() - expected[shard.name][shard.box.slices]).norm()
        errors.append(((error / (expected[shard.name].norm() + floor)).nan_to_num(1e9).item(), shard.name))
    return max(runtime.all_gather_objects(max(errors)))


def judge(folder, source, runtime, gradients_of, **sections):
    """`right`, `refused` or `wrong`, and why. A router's choice may flip, so a fault must show twice."""
    for seed in range(2):
        config = job(folder / str(runtime.rank), source, seed, **sections)
        config = config.model_copy(update={"distributed": runtime.layout})
        try:
            resolved = resolve(config, runtime.world_size)
            check_layout(resolved, runtime)
        except InputError as refusal:
            return "refused", str(refusal)
        error, name = worst_error(resolved, runtime, gradients_of(seed))
        if error < 1e-3:
            return "right", ""
    return "wrong", f"{name} is {error:.1e} off"
