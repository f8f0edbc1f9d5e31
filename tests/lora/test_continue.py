"""Adapters that PEFT made, and PEFT reading ours: on linear layers, on experts and on tokens' rows."""

import json

import peft
import pytest
import torch
import transformers

from meshwright import InputError, Trainer
from meshwright.data.tokenizers.bytes import ByteTokenizer
from tests.lora.support import held_out_loss, job, source
from tests.support import run_command, train, write_rows

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def made_by_peft(folder, base, rows=None, **options):
    model = loaded(base)
    model.resize_token_embeddings(rows)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **{"r": 3} | options))
    torch.manual_seed(0)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder / "adapter")
    return model, str(folder / "adapter")


@pytest.mark.parametrize(
    ("name", "options", "implementation"),
    [
        ("tied", {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1}, "auto"),
        ("untied", {"layers_to_transform": [1], "modules_to_save": ["lm_head", "norm"]}, "auto"),
        ("untied", {"target_modules": ".*(q_proj|lm_head)"}, "auto"),
        ("tied", {"trainable_token_indices": [200, 3]}, "auto"),
        ("untied", {"trainable_token_indices": {"embed_tokens": [4, 3], "lm_head": [5, 6, 7]}}, "auto"),
        ("gemma", {"target_modules": ["v_proj"], "trainable_token_indices": [3, 200]}, "auto"),
        ("gpt2", {"fan_in_fan_out": True}, "auto"),
        ("experts", {"target_modules": ["q_proj"], "target_parameters": STACKS}, "auto"),
        ("experts", {"target_modules": [], "target_parameters": STACKS[:1]}, "transformers"),
        ("gpt_oss", {"target_modules": ["o_proj"], "target_parameters": STACKS}, "auto"),
    ],
)
def test_an_adapter_goes_on_from_pefts_loss_and_peft_reads_the_result(
    tmp_path, name, options, implementation
):
    base = source(tmp_path, name)
    model, adapter = made_by_peft(tmp_path, base, **options)
    config = job(tmp_path, None, lora={"init_from": adapter}, model={"implementation": implementation})
    lines = train(config.replace(train={"eval_at_start": True}, export={"dir": str(tmp_path / "export")}))
    assert (lines[0]["step"], lines[0]["eval/loss"]) == (0, pytest.approx(held_out_loss(model), rel=1e-5))
    assert abs(lines[-1]["eval/loss"] - lines[0]["eval/loss"]) > 1e-3
    again = peft.PeftModel.from_pretrained(loaded(base), tmp_path / "export")
    assert held_out_loss(again) == pytest.approx(lines[-1]["eval/loss"], rel=1e-5)
    assert run_command("export", tmp_path / "run", tmp_path / "merged", "--merge")[0] == 0
    assert held_out_loss(loaded(tmp_path / "merged")) == pytest.approx(lines[-1]["eval/loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("padded", "rows", "options"),
    [
        (257, 259, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (257, 259, {"trainable_token_indices": [258]}),
        (264, None, {}),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_adapter_with_more_tokens_goes_on_from_pefts_loss(tmp_path, padded, rows, options):
    model, adapter = made_by_peft(tmp_path, source(tmp_path, "untied", vocab_size=padded), rows, **options)
    ByteTokenizer().with_tokens(["<a>", "<b>"], None).save(adapter)
    held_out = [{key: [257, 5, 258, 9, 257] for key in ("input_ids", "labels")}]
    data = {"eval": write_rows(tmp_path / "rows.jsonl", held_out)}
    config = job(tmp_path, None, lora={"init_from": adapter}, data=data)
    assert Trainer(config).evaluate()["eval/loss"] == pytest.approx(held_out_loss(model, held_out), rel=1e-5)
    first, more = (Trainer(config.replace(data={"add_tokens": new})).state_dict() for new in ([], ["<c>"]))
    for name in first.keys() & more.keys():
        torch.testing.assert_close(more[name][:2], first[name][:2])


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_of_a_model_that_was_cut_to_its_tokenizer_keeps_the_other_rows(tmp_path, caplog):
    base = source(tmp_path, "untied", vocab_size=264)
    model, adapter = made_by_peft(tmp_path, base, 257, modules_to_save=["embed_tokens", "lm_head"])
    found = Trainer(job(tmp_path, base, lora={"init_from": adapter})).state_dict()["lm_head.weight"]
    assert torch.equal(found, torch.cat([model.lm_head.weight, loaded(base).lm_head.weight[257:]]))
    assert "has 257 token ids. The model keeps all 264" in caplog.text


def test_frozen_adapters_survive_a_stage_of_their_own_a_resume_and_the_export(tmp_path):
    _, adapter = made_by_peft(tmp_path, base := source(tmp_path, "untied"), target_modules="all-linear")
    config = job(tmp_path, None, lora={"init_from": adapter}, model={"freeze": ["layers.0"]})
    whole = train(config.replace(run={"dir": str(tmp_path / "whole")}))[-1]["eval/loss"]
    train(config.replace(train={"stop_at": 1}, distributed={"pp": 2}), 2)
    resumed = train(config.replace(export={"dir": str(tmp_path / "export")}))[-1]["eval/loss"]
    exported = held_out_loss(peft.PeftModel.from_pretrained(loaded(base), tmp_path / "export"))
    assert [resumed, exported] == pytest.approx([whole, whole], rel=1e-5)


@pytest.mark.parametrize("key", ["trainable_token_indices", "target_parameters", "base_model_name_or_path"])
def test_a_malformed_option_is_named(tmp_path, key):
    settings = {"peft_type": "LORA", key: 5}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=f"malformed {key}"):
        Trainer(job(tmp_path, None, lora={"init_from": str(tmp_path)}))


def test_eval_and_generate_take_a_job_an_adapter_and_a_model(tmp_path):
    config = job(tmp_path, source(tmp_path, "tied"), lora={}, export={"dir": str(tmp_path / "adapter")})
    loss = train(config)[-1]["eval/loss"]
    run_command("export", tmp_path / "run", tmp_path / "merged", "--merge")
    texts = set()
    for path in ("run", "run/config.toml", "adapter", "merged"):
        status, output = run_command("eval", tmp_path / path, f"data.eval={config.data.eval}")
        assert (status, json.loads(output.splitlines()[-1])["eval/loss"]) == (
            0,
            pytest.approx(loss, rel=1e-5),
        )
        if path != "run/config.toml":
            texts.add(run_command("generate", tmp_path / path, "--prompt", "ab", "--max-tokens", 9))
    assert [status for status, _ in texts] == [0]
    assert "add data.eval" in run_command("eval", tmp_path / "merged")[1]
    assert json.loads((tmp_path / "adapter/generation_config.json").read_text())["eos_token_id"] == 256


@pytest.mark.parametrize(
    ("options", "keys", "message"),
    [
        ({"use_dora": True}, {}, "uses use_dora=True"),
        ({"bias": "all"}, {}, "uses bias='all'"),
        ({"rank_pattern": {"q_proj": 5}}, {}, "uses rank_pattern"),
        ({"init_lora_weights": "pissa"}, {}, "uses init_lora_weights='pissa'"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, {}, "not in the model: .*lora_embedding_A"),
        ({"modules_to_save": ["lm_head"]}, {}, "tie_word_embeddings=false"),
        ({}, {"rank": 8}, "lora.rank=8, but lora.init_from has 3"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, options, keys, message):
    _, adapter = made_by_peft(tmp_path, base := source(tmp_path, "tied"), **options)
    with pytest.raises(InputError, match=message):
        Trainer(job(tmp_path, base, lora={"init_from": adapter, **keys})).evaluate()


def test_dropout_acts_in_training_only(tmp_path):
    base = source(tmp_path, "tied")
    _, adapter = made_by_peft(tmp_path, base)
    plain, dropped = (
        train(
            job(
                tmp_path / str(p),
                base,
                lora={"init_from": adapter, "dropout": p},
                train={"eval_at_start": True},
            )
        )
        for p in (0, 0.5)
    )
    assert plain[0] == dropped[0] and plain[1]["loss"] != dropped[1]["loss"]


def test_dropout_on_experts_alone_is_refused(tmp_path):
    with pytest.raises(InputError, match="no effect on the adapters of experts"):
        train(job(tmp_path, source(tmp_path, "experts"), lora={"targets": ["experts"], "dropout": 0.5}))
