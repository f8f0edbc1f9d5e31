"""Tensor memory of real ranks on CPU: against what `meshwright plan` predicts, and as a layout splits it.

python -m benchmarks.memory            both tables of docs/planning.md; exits 1 if a prediction is 10% off
python -m benchmarks.memory experts    only the rows whose names hold that text
"""

import sys

from meshwright.config import Config
from meshwright.config.hardware import PRESETS
from meshwright.config.load import override
from meshwright.job.fill import fill_model
from meshwright.launch.local import launch
from meshwright.runtime.session import start_runtime
from meshwright.step.engine import Engine
from meshwright.tools.plan.memory import fullest_rank
from meshwright.tools.plan.search import choice_of
from meshwright.tools.plan.trace import with_made_up_data
from meshwright.tools.plan.tracking import MemoryCounter, bytes_of, track_step
from meshwright.tools.plan.workload import read_workload

DENSE = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 896,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
SPARSE = DENSE | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 192,
}
MODELS = {"dense": DENSE, "tied": DENSE | {"tie_word_embeddings": True}, "experts": SPARSE}
# A model, the ranks, and changes to the job.
LAYOUTS = [
    ("dense", 1, ""),
    ("dense", 1, "recompute=selective"),
    ("tied", 1, "recompute=full"),
    ("dense", 2, "dp_shard=2"),
    ("dense", 4, "dp_shard=4"),
    ("dense", 4, "dp_shard=4 recompute=full"),
    ("dense", 2, "dp_shard=2 reshard_after_forward=false"),
    ("dense", 2, "dp_replicate=2"),
    ("dense", 4, "dp_replicate=2 dp_shard=2 recompute=selective"),
    ("dense", 2, "tp=2"),
    ("dense", 4, "tp=4"),
    ("dense", 2, "tp=2 recompute=selective"),
    ("dense", 2, "cp=2"),
    ("dense", 2, "cp=2 recompute=selective"),
    ("dense", 4, "cp=4"),
    ("dense", 2, "pp=2"),
    ("dense", 4, "pp=4"),
    ("tied", 2, "pp=2 pp_schedule=gpipe"),
    ("dense", 4, "pp=2 dp_shard=2 pp_schedule=interleaved_1f1b"),
    ("dense", 2, "pp=2 pp_schedule=zbv"),
    ("dense", 2, "pp=2 pp_schedule=interleaved_zero_bubble"),
    ("dense", 8, "pp=2 dp_shard=2 tp=2 recompute=full"),
    ("dense", 2, "dp_shard=2 lora.rank=8"),
    ("dense", 2, "dp_shard=2 optimizer.name=muon"),
    ("dense", 1, "param_dtype=bfloat16"),
    ("dense", 2, "dp_shard=2 param_dtype=bfloat16 recompute=full"),
    ("dense", 2, "dp_shard=2 param_dtype=bfloat16 optimizer.fp32_main_params=false"),
    ("experts", 1, ""),
    ("experts", 2, "dp_shard=2 ep=2"),
    ("experts", 4, "dp_shard=4 ep=4"),
    ("experts", 4, "dp_shard=4 ep=2 recompute=full"),
    ("experts", 4, "dp_shard=2 tp=2 ep=4 recompute=selective"),
]
CPU = PRESETS["h100"].model_copy(update={"accelerator": False})


def job_of(model, ranks, changes):
    """Two micro-batches of 2 × 256 tokens on each rank, or four under a pipeline."""

    def in_section(change):
        key = change.partition("=")[0]
        return change if "." in key else f"{'train' if key == 'recompute' else 'distributed'}.{change}"

    config = Config(model={"config": MODELS[model]}, data={"seq_len": 256}, distributed={"device": "cpu"})
    config = override(config, map(in_section, changes.split()))
    layout = config.distributed.resolve(ranks)
    size = layout.dp * (8 if layout.pp > 1 else 4)
    return config.replace(
        train={"steps": 1, "global_batch_size": size, "micro_batch_size": 2, "compile": False}
    )


def measure(config):
    """On each rank: the peak by kind, the bytes of its experts, and of what one forward saves."""
    with start_runtime(config) as runtime, MemoryCounter() as counter:
        job = Engine(with_made_up_data(config, runtime.world_size), runtime)
        fill_model(job.model, 0, runtime)
        batch = next(job.batches(1))
        memory = track_step(job, batch, counter)
        experts = bytes_of(shard.local for shard in job.model.shards if ".experts." in shard.name)
        is_plain = runtime.layout.pp == 1 and config.train.recompute == "none"
        return memory, experts, saved_by_blocks(job, batch, counter) if is_plain else None


def saved_by_blocks(job, batch, counter):
    """The bytes that the blocks' forward leaves alive for backward, in one micro-batch."""
    stage, marks = job.model.stages[0], []
    blocks = job.model.provider.blocks(stage)
    blocks[0].self_attn.register_forward_pre_hook(lambda *_: marks.append(counter.live))
    blocks[-1].self_attn.register_forward_pre_hook(lambda *_: marks.append(counter.live))
    ids = batch.data["input_ids"][:2].numpy()
    stage(**job.model.provider.prepare_inputs({"input_ids": ids, "targets": ids}, job.runtime))
    # From one point of the first block to the same point of the last, so that FSDP's buffers cancel.
    return (marks[1] - marks[0]) * len(blocks) / (len(blocks) - 1)


def main(wanted=""):
    print("| Model | Ranks | Layout | Predicted MB | Tracked MB | Error |\n|---|--:|---|--:|--:|--:|")
    worst, split = 0, []
    for model, ranks, changes in LAYOUTS:
        if wanted not in f"{model} {changes}":
            continue
        config = job_of(model, ranks, changes)
        found = [measure(config)] if ranks == 1 else launch(measure, ranks, config)
        predicted = fullest_rank(read_workload(config, CPU), choice_of(config, ranks))[1].total
        tracked = max(memory.total for memory, _, _ in found)
        error, name = predicted / tracked - 1, f"| {model} | {ranks} | {changes or 'one process'} |"
        print(f"{name} {predicted / 1e6:.1f} | {tracked / 1e6:.1f} | {error:+.1%} |", flush=True)
        worst = max(worst, abs(error))
        if all(
            change.partition("=")[0] in ("dp_shard", "tp", "pp", "cp", "ep") for change in changes.split()
        ):
            sizes = zip(
                *((m.weights, experts, m.gradients, m.optimizer, saved) for m, experts, saved in found),
                strict=True,
            )
            split.append(name + "".join(f" {max(s) / 1e6:.1f} |" if all(s) else " |" for s in sizes))
    print(
        "\n| Model | Ranks | Layout | Weights MB | Of which experts | Gradients | Optimizer | Activations |"
    )
    print("|---|--:|---|--:|--:|--:|--:|--:|", *split, sep="\n")
    return worst > 0.1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
