import json
from pathlib import Path

import pytest

from meshwright.config import load_config
from meshwright.errors import InputError
from meshwright.job.resolve import resolve
from meshwright.tools.outline import builtin_architecture
from meshwright.tools.verify.shrink import shrink
from tests.support import SPARSE, run_command, tiny_job

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "nproc"), [("llama3-8b", 2), ("llama3-8b-lora", 2), ("llama3-70b", 4), ("qwen3-30b-a3b", 2)]
)
def test_a_large_example_is_verified_without_its_data_or_weights(name, nproc):
    status, output = run_command(
        "verify", EXAMPLES / f"{name}.toml", "--shrink", "--nproc", nproc, "--steps", 2
    )
    assert status == 0 and output.startswith("Shrunk to"), output


@pytest.mark.parametrize(
    ("name", "changes", "nproc", "expected"),
    [
        ("llama3-70b", [], 32, "pp 4 × dp_shard 2 × tp 4, interleaved_1f1b"),
        ("llama3-70b", ["distributed.dp_shard=32"], 16, "pp 2 × dp_shard 2 × tp 4, interleaved_1f1b"),
        ("llama3-70b", [], 8, "pp 2 × dp_shard 2 × tp 2, interleaved_1f1b"),
        ("llama3-70b", [], 3, "dp_shard 3"),
        ("llama3-8b", [], 4, "dp_replicate 2 × dp_shard 2"),
        ("qwen3-30b-a3b", ["distributed.edp_shard=8"], 4, "dp_shard 4, ep 4"),
    ],
)
def test_the_layout_keeps_as_many_axes_as_the_ranks_allow(name, changes, nproc, expected, tmp_path):
    small = shrink(load_config(EXAMPLES / f"{name}.toml", changes), nproc, 3, tmp_path)
    assert small.distributed.resolve(nproc).describe() == expected


def test_a_degree_that_is_overridden_is_never_changed():
    status, output = run_command(
        "verify", EXAMPLES / "llama3-70b.toml", "--shrink", "--nproc", 2, "distributed.tp=4"
    )
    assert status == 2 and "does not divide the world size 2" in output


def test_what_was_uneven_stays_uneven(tmp_path):
    sizes = {
        "vocab_size": 50257,
        "intermediate_size": 1001,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
    }
    job = tiny_job(
        arch=SPARSE | sizes | {"pad_token_id": 50256}, distributed={"tp": 4}, train={"global_batch_size": 101}
    )
    small = shrink(job, 8, 3, tmp_path)
    arch = builtin_architecture(small)
    assert arch.vocab_size < 600 and arch.vocab_size % 4 == 1 and arch.intermediate_size % 4 == 1
    assert arch.kv_heads % 4 and arch.sparse_layers and small.train.global_batch_size % 2


def test_patterns_of_layers_that_are_gone_are_dropped_and_mistakes_stay(tmp_path):
    changes = ["model.freeze=[layers.0, layers.31, typo]", "lora.targets=[layers.30.mlp, q_proj]"]
    small = shrink(load_config(EXAMPLES / "llama3-8b-lora.toml", changes), 2, 3, tmp_path)
    assert small.model.freeze == ["layers.0", "typo"] and small.lora.targets == ["q_proj"]


def test_a_source_gives_only_its_architecture(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SPARSE | {"hidden_size": 4096, "unsloth_version": "1"}))
    small = shrink(tiny_job(arch={}, model={"source": str(tmp_path)}), 2, 3, tmp_path)
    assert resolve(small, 2).provider.arch.hidden_size == 64


def test_a_transformers_model_keeps_its_depth_its_windows_and_what_divides_it(tmp_path):
    small = shrink(load_config(EXAMPLES / "gpt-oss-20b.toml", ["distributed.tp=16"]), 16, 3, tmp_path)
    keys = resolve(small, 16).provider.config
    assert keys["num_hidden_layers"] == 24 and keys["sliding_window"] < small.data.seq_len
    assert keys["num_attention_heads"] % 16 == 0 != keys["num_key_value_heads"] % 16
    assert keys["num_local_experts"] == 8 and keys["hidden_size"] <= 256


def test_a_source_with_a_tower_is_shrunk_to_one_that_leaves_it_out(tmp_path):
    config = load_config(EXAMPLES / "gemma3-27b.toml", ["model.config.text_config.num_hidden_layers=2"])
    language = resolve(shrink(config, 2, 3, tmp_path), 2).language
    assert language.left_out and language.vocab_size < 512


def test_a_model_of_your_own_is_refused(tmp_path):
    with pytest.raises(InputError, match="model of your own"):
        shrink(tiny_job(code={"model": "own:model"}), 2, 3, tmp_path)
