import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from meshwright.config import load_config
from meshwright.config.hardware import PRESETS
from tests.support import DENSE, run_command

EXAMPLES = Path(__file__).parents[2] / "examples"
LLAMA = EXAMPLES / "llama3-8b.toml"
LARGE = {"llama3-8b": 64, "llama3-8b-lora": 1, "llama3-70b": 512, "qwen3-30b-a3b": 64}
# hidden, intermediate, layers, heads, key heads, vocabulary, sequence
SHAPES = {
    "8B": (4096, 14336, 32, 32, 8, 128256, 4096),
    "15B": (5120, 17920, 40, 40, 8, 128256, 4096),
    "Llama-3 8B": (4096, 14336, 32, 32, 8, 128256, 8192),
    "Llama-3 70B": (8192, 28672, 80, 64, 8, 128256, 8192),
    "Llama-2 13B": (5120, 13824, 40, 40, 40, 32000, 4096),
    "Llama-2 70B": (8192, 28672, 80, 64, 8, 32000, 4096),
}
# Shape, dp_shard, tp, micro-batch, accumulation, compiled, recomputation, tokens a second.
# KempnerForge's benchmarks/mfu_scaling report of 2026-04-05, on nodes of four H200.
H200_RUNS = [
    ("8B", 1, 1, 2, 4, True, "full", 10471),
    ("8B", 2, 1, 2, 4, True, "full", 18728),
    ("8B", 1, 2, 4, 2, True, "full", 13163),
    ("8B", 2, 4, 4, 2, True, "full", 44299),
    ("15B", 8, 1, 4, 4, False, "full", 35405),
    ("15B", 2, 4, 4, 4, True, "full", 27345),
    ("15B", 8, 4, 4, 4, True, "full", 104309),
]
# torchtitan's docs/performance.md at commit 0413364, on 64 A100.
A100_RUNS = [
    ("Llama-3 8B", 64, 1, 1, 1, False, "selective", 64 * 2973),
    ("Llama-3 70B", 64, 1, 1, 1, False, "full", 64 * 331),
    ("Llama-2 13B", 64, 1, 2, 1, False, "none", 64 * 2162),
    ("Llama-2 70B", 64, 1, 2, 1, False, "full", 64 * 353),
]


def plan(job, gpus, *arguments, hardware="h100"):
    status, output = run_command("plan", job, "--gpus", gpus, "--hardware", hardware, "--json", *arguments)
    assert status == 0, output
    return json.loads(output)


def only(job, gpus, *arguments, **options):
    """The one row that is left when everything is held; what is not given is 1, or off."""
    held = [f"distributed.{name}=1" for name in ("tp", "pp", "cp", "ep", "dp_replicate")]
    held += ["distributed.pp_schedule=1f1b", "train.micro_batch_size=1", "train.recompute=full"]
    (row,) = plan(job, gpus, *held, *arguments, **options)
    return row


def predicted(run, hardware, per_node):
    shape, dp_shard, tp, rows, accumulation, compiled, recompute, _ = run
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    )
    *sizes, length = SHAPES[shape]
    changes = [f"model.config.{name}={size}" for name, size in zip(names.split(), sizes, strict=True)]
    changes += [f"data.seq_len={length}", f"distributed.tp={tp}", f"train.micro_batch_size={rows}"]
    changes += [f"train.global_batch_size={dp_shard * rows * accumulation}", f"train.compile={compiled}"]
    changes += [f"train.recompute={recompute}", "--gpus-per-node", per_node]
    changes += ["optimizer.fp32_main_params=false"] * (dp_shard * tp == 1)  # Else it does not fit on one.
    return only(LLAMA, dp_shard * tp, *changes, hardware=hardware)["tokens_per_s"]


@pytest.mark.parametrize(("runs", "hardware", "per_node"), [(H200_RUNS, "h200", 4), (A100_RUNS, "a100", 8)])
def test_speed_is_within_a_quarter_of_published_runs_and_in_their_order(runs, hardware, per_node):
    ours, theirs = [predicted(run, hardware, per_node) for run in runs], [run[-1] for run in runs]
    assert ours == pytest.approx(theirs, rel=0.25)
    assert sorted(theirs) == [rate for _, rate in sorted(zip(ours, theirs, strict=True))]


@pytest.mark.parametrize(("name", "gpus"), LARGE.items())
def test_rows_are_valid_layouts_that_fit_and_the_best_can_be_pasted(name, gpus):
    job = EXAMPLES / f"{name}.toml"
    rows = plan(job, gpus)
    assert [row["tokens_per_s"] for row in rows] == sorted(
        (row["tokens_per_s"] for row in rows), reverse=True
    )
    for row in rows:
        assert row["pp"] * row["dp_replicate"] * row["dp_shard"] * row["cp"] * row["tp"] == gpus
        assert row["dp_shard"] * row["cp"] * row["tp"] % row["ep"] == 0
        assert 0 < row["memory_bytes"] < 80 * 2**30 and min(row["memory"].values()) > 0 and 0 < row["mfu"] < 1
    assert plan(job, gpus, *rows[0]["overrides"]) == rows[:1]


@pytest.mark.parametrize(("name", "gpus"), LARGE.items())
def test_the_layout_that_an_example_gives_fits(name, gpus):
    config = load_config(EXAMPLES / f"{name}.toml")
    held = [
        f"distributed.{k}={v}"
        for k, v in config.distributed.resolve(gpus).model_dump(exclude_unset=True).items()
    ]
    held += [f"train.{key}={getattr(config.train, key)}" for key in ("micro_batch_size", "recompute")]
    assert only(EXAMPLES / f"{name}.toml", gpus, *held)["memory_bytes"] < 80e9


def test_overrides_are_held_and_the_job_file_is_not():
    rows = plan(LLAMA, 16, "distributed.tp=2", "train.micro_batch_size=3")
    assert {(row["tp"], row["micro_batch_size"]) for row in rows} == {(2, 3)}
    assert len({row["dp_shard"] for row in rows}) > 1 and len({row["recompute"] for row in rows}) > 1
    assert {row["dp_shard"] for row in plan(LLAMA, 16, "distributed.dp_shard=4")} == {4}


def test_the_text_gives_the_table_and_overrides_that_replace_the_files_split(tmp_path):
    job = tmp_path / "job.toml"
    job.write_text(f'extends = "{LLAMA}"\n[distributed]\npp = 3\npp_split = [11, 11, 10]\n')
    status, output = run_command(
        "plan", job, "--gpus", 16, "--hardware", "H100", "--top", 3, "distributed.pp=2"
    )
    assert status == 0 and output.count(" days") == 3
    assert load_config(job, shlex.split(output.splitlines()[-1])).distributed.resolve(16).pp == 2


def test_when_nothing_fits_it_names_a_count_that_does():
    job = EXAMPLES / "llama3-70b.toml"
    status, output = run_command("plan", job, "--gpus", 2, "--hardware", "a100")
    assert status == 1 and "Nothing fits on 2 × A100" in output
    needed = int(output.split()[-2])
    assert plan(job, needed, hardware="a100")
    assert run_command("plan", job, "--gpus", needed // 2, "--hardware", "a100")[0] == 1


def test_state_follows_the_optimizer_and_what_is_trained():
    def memory(*changes):
        return only(LLAMA, 8, *changes)["memory"]

    parameters, layers = 8_030_261_248, 32 * 218_103_808
    assert memory()["optimizer"] == pytest.approx(8 * parameters / 8, rel=1e-5)
    assert memory("optimizer.fp32_main_params=false")["optimizer"] == pytest.approx(
        4 * parameters / 8, rel=1e-5
    )
    assert memory("optimizer.name=muon")["optimizer"] == pytest.approx(parameters - layers / 2, rel=1e-5)
    assert memory("model.freeze=[layers]")["gradients"] == pytest.approx((parameters - layers) / 2, rel=1e-3)
    assert (
        memory("lora.rank=8")["optimizer"] == 20_971_520
    )  # PEFT's count for these adapters, 8 bytes over 8.


def test_time_responds_to_what_slows_a_step():
    def seconds(*changes, **options):
        return only(LLAMA, 16, *changes, **options)["seconds"]

    assert seconds("train.recompute=selective")["compute"] < seconds()["compute"]
    assert seconds("train.float8=rowwise")["compute"] < seconds()["compute"]
    within, across = (seconds("distributed.tp=8", "--gpus-per-node", size) for size in (8, 1))
    assert across["communication"] > 2 * within["communication"]
    interleaved = seconds("distributed.pp=4", "distributed.pp_schedule=interleaved_1f1b")
    assert seconds()["bubble"] == 0 < interleaved["bubble"] < seconds("distributed.pp=4")["bubble"]


def test_own_figures_may_start_from_a_preset(tmp_path):
    (tmp_path / "slow.toml").write_text('preset = "h100"\nnetwork_gb_per_s = 1.25\n')
    usual, slow = (only(LLAMA, 16, hardware=name)["seconds"] for name in ("h100", tmp_path / "slow.toml"))
    assert slow["compute"] == usual["compute"] and slow["communication"] > 10 * usual["communication"]


def test_local_hardware_plans_the_starter(tmp_path):
    run_command("init", tmp_path)
    best = plan(tmp_path / "job.toml", 2, hardware="local")[0]
    assert best["memory_bytes"] < 1e9 and best["total_seconds"] == pytest.approx(400 * best["step_seconds"])


def test_a_source_needs_only_its_config_and_no_torch(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DENSE | {"unsloth_version": "1"}))
    (tmp_path / "job.toml").write_text(f'[model]\nsource = "{tmp_path}"\n')
    program = "import sys; sys.modules['torch'] = None; from meshwright.cli import main; main()"
    arguments = ["plan", tmp_path / "job.toml", "--gpus", "2", "--hardware", "a100", "--json"]
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)[0]["total_seconds"] is None  # An epoch's length needs the data.


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--hardware", "v100"], ", ".join(PRESETS)),
        (["--hardware", "missing.toml"], "Cannot read the hardware file"),
        (["--hardware", "own.toml"], "memory_gb is required"),
        (["--hardware", "h100", "distributed.tp=3"], "does not divide the model's 32 attention heads"),
        (["--hardware", "h100", "distributed.pp=5"], "does not divide the world size 24"),
        (["--hardware", "h100", "distributed.ep=2"], "needs a model with experts"),
        (["--hardware", "h100", "model.freeze=[embedd]"], "matches no weight"),
        (["--hardware", "h100", "code.model=own:model"], "--trace"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.toml").write_text("tflops = 100\n")
    status, output = run_command("plan", LLAMA, "--gpus", 24, *arguments)
    assert status == 2 and cause in output


def test_a_transformers_model_is_ranked_from_its_shapes_in_the_dimensions_that_it_has(tmp_path):
    keys = {"model_type": "bloom", "vocab_size": 50_000, "hidden_size": 2048, "n_layer": 4, "n_head": 16}
    job = {"model": {"config": keys}, "data": {"seq_len": 8192}, "train": {"global_batch_size": 4}}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    status, output = run_command("plan", tmp_path / "job.yaml", "--gpus", 4, "--hardware", "h100", "--json")
    assert status == 0, output
    rows = json.loads(output)
    assert {row["cp"] for row in rows} == {1} and {row["pp"] for row in rows} == {1, 2, 4}
    assert all(("tp gathers" in "".join(row["notes"])) == (row["tp"] > 1) for row in rows)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**keys))
    sharded = next(row for row in rows if row["dp_shard"] == 4)
    assert sharded["memory"]["optimizer"] == pytest.approx(8 * model.num_parameters() / 4, rel=1e-3)
