"""Whole runs on one null GPU in bfloat16, beside float32 on the CPU."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from meshwright import RunError, Trainer
from tests import support
from tests.census import judge
from tests.census.configs import tiny_keys
from tests.null_gpu.support import DENSE, SPARSE, assert_follows, cpu_job, fit_each, on_gpu, on_ranks
from tests.support import run_command, stored_tensors, train
from tests.weights.tiny import load_model, save_model

TRANSFORMERS = {"model": {"implementation": "transformers"}}
CASES = {
    "dense, compiled": (DENSE, {"train": {"compile": "auto"}}),
    "experts, compiled, selective": (SPARSE, {"train": {"compile": "auto", "recompute": "selective"}}),
    "experts of odd sizes": (support.SPARSE | {"num_hidden_layers": 2}, {"train": {"recompute": "full"}}),
    "bias, Muon": (SPARSE, {"model": {"balancing": "bias"}, "optimizer": {"name": "muon"}}),
    "stochastic rounding": (DENSE, {"optimizer": {"fp32_main_params": False}}),
    "offload": (DENSE, {"optimizer": {"offload": True}}),
    "float8": (DENSE, {"train": {"float8": "tensorwise", "recompute": "selective"}}),
    "float8 by rows": (DENSE, {"train": {"float8": "rowwise"}}),
    "Transformers' Llama": (DENSE, TRANSFORMERS),
    "Transformers' Gemma 2": (DENSE | {"model_type": "gemma2", "sliding_window": 5}, {}),
    # With so many experts, some get no token.
    "Transformers' experts": (DENSE | {"model_type": "mixtral", "num_local_experts": 40}, TRANSFORMERS),
    "Transformers' experts, compiled": (
        DENSE | {"model_type": "mixtral", "num_local_experts": 40},
        TRANSFORMERS | {"train": {"compile": "auto"}},
    ),
}


def run_on_both(config, tmp_path):
    """On the GPU the run is saved in the background after two steps, and resumed."""
    expected = train(config.replace(train={"float8": None, "compile": False}))
    gpu = on_gpu(config, tmp_path / "gpu")
    if config.model.balancing != "bias":  # Transformers' format has no place for the bias.
        gpu = gpu.replace(export={"dir": str(tmp_path / "export")})
    train(gpu.replace(train={"stop_at": 2}))
    found = train(gpu)
    assert_follows(found, expected, 2e-2 if config.train.float8 else 1e-2)
    with Trainer(gpu) as reopened:
        assert reopened.evaluate()["eval/loss"] == pytest.approx(found[-1]["eval/loss"], rel=1e-6)
    return gpu, found


@pytest.mark.parametrize("case", CASES)
def test_a_run_trains_resumes_evaluates_and_exports_as_on_the_cpu(tmp_path, case):
    arch, sections = CASES[case]
    gpu, lines = run_on_both(cpu_job(tmp_path / "cpu", arch, **sections), tmp_path)
    if gpu.export.dir is not None:
        exported = cpu_job(tmp_path / "exported", {}, model={"source": gpu.export.dir})
        assert Trainer(exported).evaluate()["eval/loss"] == pytest.approx(lines[-1]["eval/loss"], rel=1e-2)
        name = "model.layers.1.self_attn.q_proj.weight"
        stored = stored_tensors(gpu.run.dir)[f"model/{name}"]
        assert torch.equal(load_model(gpu.export.dir).get_parameter(name), stored.float())


@pytest.mark.parametrize(
    ("name", "recompute"),
    [
        ("gemma4_text", "full"),
        ("gpt_oss", "selective"),
        ("deepseek_v3", "none"),
        ("qwen3_5_text", "selective"),
    ],
)
def test_a_transformers_family_runs_compiled_and_exports(tmp_path, name, recompute):
    """Larger random weights would blow up bfloat16's rounding, on the CPU as well."""
    keys = tiny_keys(name) | {"vocab_size": 257, "vocab_size_per_layer_input": 257}
    source = judge.save_source(tmp_path / "source", keys, noise=0.01)
    if name == "gemma4_text":  # It does not scale its scores, so norms of 1 make its attention one-hot.
        tensors = load_file(source / "model.safetensors")
        softer = {key: tensor / 8 for key, tensor in tensors.items() if key.endswith("q_norm.weight")}
        save_file(tensors | softer, source / "model.safetensors", {"format": "pt"})
    config = cpu_job(tmp_path / "cpu", {}, model={"source": str(source)})
    gpu, lines = run_on_both(config.replace(train={"compile": "auto", "recompute": recompute}), tmp_path)
    exported = cpu_job(tmp_path / "exported", {}, model={"source": gpu.export.dir})
    assert Trainer(exported).evaluate()["eval/loss"] == pytest.approx(lines[-1]["eval/loss"], rel=1e-2)


@pytest.mark.parametrize(
    ("family", "keys"),
    [("qwen2", {}), ("gpt2", {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0})],
    ids=["built in", "Transformers"],
)
def test_lora_on_a_source_exports_its_adapters_and_generates(tmp_path, family, keys):
    source = save_model(tmp_path / "source", family, **keys)
    config = cpu_job(tmp_path / "cpu", {}, model={"source": str(source)}, lora={"rank": 4})
    gpu, _ = run_on_both(config.replace(data={"tokenizer": "bytes"}), tmp_path)
    adapters = load_file(tmp_path / "export/adapter_model.safetensors")
    assert adapters and all(tensor.isfinite().all() and tensor.any() for tensor in adapters.values())
    status, output = run_command("generate", gpu.run.dir, "--prompt", "ab", "--max-tokens", 3)
    assert status == 0, output


def test_qlora_with_experts_new_tokens_and_samples_runs_compiled(tmp_path):
    config = cpu_job(
        tmp_path / "cpu",
        {},
        model={"source": str(save_model(tmp_path / "source", "qwen3_moe")), "quantize": "nf4"},
        lora={"targets": ["all-linear", "experts"], "train_tokens": [3, 200]},
        samples={"prompts": ["ab"], "max_tokens": 2},
    )
    run_on_both(config.replace(data={"tokenizer": "bytes"}, train={"compile": "auto"}), tmp_path)
    assert (tmp_path / "gpu/samples.jsonl").exists()


def test_running_out_of_memory_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("NULL_GPU_MEMORY_MIB", "16")
    with pytest.raises(RunError, match=r"(?s)ran out of memory.*train\.micro_batch_size"):
        on_ranks(fit_each, 1, [on_gpu(cpu_job(None), tmp_path)])
