"""Adapters that PEFT made, and PEFT reading ours: on linear layers, on experts and on tokens' rows."""

import json

import peft
import pytest
import torch
import transformers

from meshwright import InputError, Trainer
from tests.lora.support import held_out_loss, job, source
from tests.support import run_command, train

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def made_by_peft(folder, base, **options):
    model = peft.get_peft_model(loaded(base), peft.LoraConfig(task_type="CAUSAL_LM", **{"r": 3} | options))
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
        ("tied", {"trainable_token_indices": [3, 200]}, "auto"),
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
