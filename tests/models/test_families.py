import pytest
import torch
import transformers

from meshwright.errors import InputError
from meshwright.models.spec.architecture import FAMILIES, Unsupported, known_keys, read_architecture
from meshwright.models.spec.spellings import merge_config
from meshwright.models.transformers.config import transformers_config
from meshwright.train.trainer import Trainer
from tests.weights import tiny

SCALINGS = {
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": {"factor": 4.0, "beta_fast": 8.0, "mscale": 1.0, "mscale_all_dim": 0.5},
}


def assert_logits_match(folder, source, reference=None, **changes):
    config = tiny.job(folder, source, model={"implementation": "builtin", "config": changes})
    expected = (reference or tiny.load_model(source))(tiny.IDS).logits
    torch.testing.assert_close(tiny.logits(config), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_gives_the_logits_of_transformers(tmp_path, family):
    source = tiny.save_model(tmp_path / "source", family)
    assert (source / "model.safetensors.index.json").exists()
    assert_logits_match(tmp_path, source)


@pytest.mark.parametrize("kind", SCALINGS)
@pytest.mark.parametrize("spelling", ["old", "new"])
def test_rope_scaling_in_either_spelling(tmp_path, kind, spelling):
    source = tiny.save_model(tmp_path / "source", max_position_embeddings=128)
    scaling = SCALINGS[kind] | ({} if kind == "linear" else {"original_max_position_embeddings": 32})
    if spelling == "old":
        tiny.edit_config(source, ["rope_parameters"], rope_theta=50.0, rope_scaling={"type": kind, **scaling})
    else:
        tiny.edit_config(source, rope_parameters={"rope_type": kind, "rope_theta": 50.0, **scaling})
    assert_logits_match(tmp_path, source)


def test_an_original_length_beside_the_rope_table_counts(tmp_path):
    source = tiny.save_model(tmp_path / "source")
    rope = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 512}
    tiny.edit_config(source, rope_parameters=rope, original_max_position_embeddings=16)
    assert_logits_match(tmp_path, source)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_experts_saved_fused_load_too(tmp_path, family):
    model = tiny.load_model(tiny.save_model(tmp_path / "published", family))
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert_logits_match(tmp_path, tmp_path / "fused", model)


def test_a_job_can_untie_the_sources_embeddings(tmp_path):
    assert_logits_match(tmp_path, tiny.save_model(tmp_path / "source"), tie_word_embeddings=False)


def test_a_head_that_differs_is_not_dropped_for_a_tie(tmp_path):
    source = tiny.save_model(tmp_path / "source", tie_word_embeddings=False)
    tiny.edit_config(source, tie_word_embeddings=True)
    with pytest.raises(InputError, match="tie_word_embeddings=false"):
        tiny.logits(tiny.job(tmp_path, source))


def test_a_change_wins_over_the_sources_other_spelling(tmp_path):
    source = tiny.save_model(tmp_path / "source", "qwen2")
    changed = tiny.save_model(tmp_path / "changed", "qwen2", rope_theta=50.0, max_window_layers=0)
    assert_logits_match(tmp_path, source, tiny.load_model(changed), rope_theta=50.0, max_window_layers=0)


LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    "source",
    [{"rope_theta": 50.0, "rope_scaling": LINEAR}, {"rope_parameters": {**LINEAR, "rope_theta": 50.0}}],
)
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"rope_theta": 9.0}, {**LINEAR, "rope_theta": 9.0}),
        ({"rope_parameters": {"rope_theta": 9.0}}, {**LINEAR, "rope_theta": 9.0}),
        ({"rope_scaling": {"factor": 3.0}}, {**LINEAR, "rope_theta": 50.0, "factor": 3.0}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 50.0}),
        ({"rope_parameters": {"rope_type": "default"}}, {"rope_type": "default", "rope_theta": 50.0}),
    ],
)
def test_a_change_to_rope_keeps_what_it_does_not_name(source, changes, expected):
    merged = merge_config(tiny.SIZES | source, changes)
    assert transformers_config(merged).rope_parameters == expected
    assert read_architecture(merged).rope.model_dump(include=set(expected)) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_keys_and_defaults_are_those_of_transformers(family):
    sizes = {"model_type": family, "vocab_size": 8, "hidden_size": 128, "intermediate_size": 8}
    sizes |= {"num_hidden_layers": 30, "num_attention_heads": 32}
    sizes |= {"use_sliding_window": True} if family.startswith("qwen") else {}
    explicit = transformers.AutoConfig.for_model(**sizes).to_dict()
    assert explicit.keys() <= known_keys(family)
    assert read_architecture(sizes) == read_architecture(explicit)


@pytest.mark.parametrize(
    "option",
    [
        {"hidden_act": "gelu"},
        {"attention_dropout": 0.1},
        {"partial_rotary_factor": 0.5},
        {"is_causal": False},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
        {"per_layer_config": {"0": {"intermediate_size": 8}}},
        {"model_type": "mixtral", "router_jitter_noise": 0.1},
        {"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"]},
    ],
    ids=lambda option: list(option)[-1],
)
def test_an_option_that_is_not_implemented_is_never_ignored(option):
    with pytest.raises(Unsupported, match="not implemented"):
        read_architecture(tiny.SIZES | option)


def test_an_option_that_is_not_implemented_moves_the_job_to_transformers(tmp_path):
    source = tiny.save_model(tmp_path / "source", hidden_act="gelu")
    with Trainer(tiny.job(tmp_path, source)) as trainer:
        expected = -tiny.log_probs(tiny.load_model(source)).mean()
        assert trainer.evaluate()["eval/loss"] == pytest.approx(expected.item(), rel=1e-5)
