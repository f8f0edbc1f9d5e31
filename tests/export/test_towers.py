"""A source with a vision tower that is tuned on text, against the source's own class."""

import json

import peft
import pytest
import torch
import transformers

from meshwright.checkpoint.store import find_checkpoint
from meshwright.errors import InputError
from meshwright.export.run import export_run
from tests.export.test_export import assert_same_loss, document, weights
from tests.support import train
from tests.weights import tiny

TEXT = tiny.SIZES | {"head_dim": 8}
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP |= {"image_size": 16, "patch_size": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_ROPE = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "mrope_section": [2, 1, 1],
    "partial_rotary_factor": 1.0,
}
FAMILIES = {
    "gemma3": {"text_config": TEXT, "vision_config": SIGLIP, "mm_tokens_per_image": 4},
    "mistral3": {
        "text_config": TEXT,
        "vision_config": SIGLIP | {"head_dim": 8},
        "tie_word_embeddings": False,
    },
    "qwen3_vl": {
        "text_config": TEXT | {"rope_parameters": QWEN_ROPE},
        "vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]},
    },
    "qwen3_5": {
        "text_config": TEXT
        | {"rope_parameters": QWEN_ROPE, "layer_types": ["linear_attention", "full_attention"]}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
        "vision_config": QWEN_VISION,
    },
}
PROCESSOR = {"image_processor_type": "Some", "size": 16}


def save(folder, family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(FAMILIES[family])))
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder


def load(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def is_text(name):
    return "language_model" in name or "lm_head" in name


@pytest.mark.parametrize("family", FAMILIES)
def test_a_full_fine_tune_comes_back_whole(tmp_path, family):
    source, out = save(tmp_path / "source", family), tmp_path / "out"
    lines = train(tiny.job(tmp_path, source, export={"dir": str(out)}))
    before, after = weights(source), weights(out)
    assert after.keys() == before.keys()
    assert {name for name in before if not torch.equal(before[name], after[name])} == set(
        filter(is_text, before)
    )
    assert not [
        name for name in find_checkpoint(tmp_path / "run").tensors if "vis" in name or "modal" in name
    ]
    assert document(out)["architectures"] == document(source)["architectures"]
    assert document(out, "preprocessor_config") == PROCESSOR
    assert_same_loss(load(out), lines)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_an_adapter_acts_on_the_sources_own_class_and_only_on_its_text(tmp_path, family):
    source = save(tmp_path / "source", family)
    lines = train(tiny.job(tmp_path, source, lora={"rank": 2, "also_train": ["embed_tokens"]}))
    adapted = peft.PeftModel.from_pretrained(load(source), export_run(tmp_path / "run", tmp_path / "adapter"))
    assert all(is_text(name) for name, _ in adapted.named_parameters() if "lora_" in name)
    assert_same_loss(adapted, lines)
    assert_same_loss(load(export_run(tmp_path / "run", tmp_path / "merged", merge=True)), lines)


def test_the_towers_need_the_base(tmp_path):
    source = save(tmp_path / "source", "gemma3")
    train(tiny.job(tmp_path, source))
    moved = source.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="is gone; if it has moved, name it with --source"):
        export_run(tmp_path / "run", tmp_path / "out")
    assert (
        weights(export_run(tmp_path / "run", tmp_path / "out", source=str(moved))).keys()
        == weights(moved).keys()
    )
