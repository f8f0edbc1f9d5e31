"""Tokens that the source lacks."""

import json

import peft
import pytest
import torch
import transformers

from meshwright import InputError, Trainer
from meshwright.data.tokenizers.bytes import ByteTokenizer
from tests.data.samples import assistant, user
from tests.lora.support import held_out_loss, job, source
from tests.support import run_command, train, write_rows

TEMPLATE = (
    "{% for m in messages %}{{ '<|turn|>' + m.role[0] + m.content + '<|done|>' }}{% endfor %}"
    "{{ '<|turn|>a' if add_generation_prompt else '' }}"
)
NEW = ["<|turn|>", "<|done|>"]


def chat_job(folder, name, source_keys=None, **sections):
    (folder / "chat.jinja").write_text(TEMPLATE)
    rows = write_rows(folder / "chat.jsonl", [{"messages": [user(q), assistant("ok")]} for q in "abcdefg"])
    data = {"train": rows, "eval": rows, "chat_template": str(folder / "chat.jinja"), "add_tokens": NEW}
    return job(folder, source(folder, name, **source_keys or {}), data=data).replace(**sections)


def as_rows(tokenizer):
    ids = [tokenizer.apply_chat_template([user(q), assistant("ok")], return_dict=False) for q in "abcdefg"]
    return [{"input_ids": row, "labels": [-100] * (len(row) - 3) + row[-3:]} for row in ids]


@pytest.mark.parametrize(("name", "keys"), [("untied", {}), ("gemma", {}), ("tied", {"vocab_size": 264})])
def test_new_rows_start_from_the_mean_and_under_lora_only_they_change(tmp_path, name, keys):
    config = chat_job(tmp_path, name, keys, lora={}, export={"dir": str(tmp_path / "adapter")})
    base = transformers.AutoModelForCausalLM.from_pretrained(config.model.source)
    tables = [key for key, weight in base.named_parameters() if len(weight) == base.config.vocab_size]
    first = Trainer(config).state_dict()
    for key in tables:
        torch.testing.assert_close(first[key][257:259], base.get_parameter(key)[:257].mean(0).expand(2, -1))
    loss = train(config)[-1]["eval/loss"]
    run_command("export", tmp_path / "run", tmp_path / "merged", "--merge")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    for key in tables:
        assert (merged.get_parameter(key) != first[key]).any(1).nonzero()[:, 0].tolist() == [257, 258]
    rows = as_rows(transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter"))
    for model in (merged, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")):
        assert held_out_loss(model, rows) == pytest.approx(loss, rel=1e-5)
    assert 258 in json.loads((tmp_path / "adapter/generation_config.json").read_text())["eos_token_id"]
    again = job(tmp_path / "again", None, lora={"init_from": str(tmp_path / "adapter")})
    again = again.replace(data={"train": config.data.train, "eval": config.data.train})
    assert Trainer(again).evaluate()["eval/loss"] == pytest.approx(loss, rel=1e-5)


def test_a_base_model_learns_a_template_under_lora_and_tp_and_then_stops(tmp_path):
    export = {"dir": str(tmp_path / "export"), "merge": True}
    config = chat_job(tmp_path, "untied", lora={}, export=export, train={"steps": 30, "micro_batch_size": 7})
    config = config.replace(data={"eos_token": "<|done|>"}, distributed={"tp": 2}, samples={"prompts": ["z"]})
    train(config, 2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    inputs = tokenizer.apply_chat_template([user("z")], add_generation_prompt=True, return_tensors="pt")
    ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export").generate(
        **inputs, max_new_tokens=9
    )
    assert (tokenizer.decode(ids[0]), tokenizer.eos_token) == (
        "<|turn|>uz<|done|><|turn|>aok<|done|>",
        "<|done|>",
    )
    assert json.loads((tmp_path / "run/samples.jsonl").read_text())["samples"] == [
        {"prompt": "z", "text": "ok"}
    ]


def test_a_larger_tokenizer_grows_the_model_also_on_a_resume(tmp_path):
    ByteTokenizer().with_tokens(NEW, None).save(tmp_path / "tokenizer")
    config = chat_job(tmp_path, "tied", data={"add_tokens": [], "tokenizer": str(tmp_path / "tokenizer")})
    train(config.replace(train={"stop_at": 1}))
    loss = train(config)[-1]["eval/loss"]
    assert Trainer(config).state_dict()["model.embed_tokens.weight"].shape[0] == 259
    assert json.loads(run_command("eval", tmp_path / "run")[1])["eval/loss"] == pytest.approx(loss)


def test_an_end_of_turn_that_is_untrained_and_frozen_is_warned_of(tmp_path, caplog):
    config = chat_job(tmp_path, "untied", {"vocab_size": 259}, lora={})
    ByteTokenizer().with_tokens(NEW, None).save(config.model.source)
    Trainer(config)
    Trainer(config.replace(data={"add_tokens": []}, lora={"also_train": ["lm_head"]}))
    assert not caplog.text
    Trainer(config.replace(data={"add_tokens": []}))
    assert 'may never stop. Set data.add_tokens = ["<|done|>"]' in caplog.text
    Trainer(config.replace(model={"freeze": ["lm_head"]}))
    assert "Take that layer out of model.freeze" in caplog.text


def test_a_new_end_token_keeps_the_sources_special_ids(tmp_path):
    ids = {"eos_token_id": 256, "bos_token_id": 1, "pad_token_id": 0}
    config = chat_job(tmp_path, "untied", ids, export={"dir": str(tmp_path / "export")})
    train(config.replace(data={"eos_token": "<|done|>"}))
    found = json.loads((tmp_path / "export/generation_config.json").read_text())
    assert {key: found[key] for key in ids} == ids | {"eos_token_id": [258, 256]}


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": {"config": {"vocab_size": 264}}}, "cannot hold the changes to model.config"),
        (
            {"model": {"implementation": "transformers"}, "lora": {"targets": ["lm_head"]}},
            "cannot hold both an adapter and trained tokens for lm_head",
        ),
        ({"train": {"patience": 1}, "export": {"checkpoint": 2}}, "patience may end the run before"),
    ],
)
def test_an_export_that_would_not_load_is_refused_before_training(tmp_path, sections, message):
    config = chat_job(tmp_path, "untied", lora={}, export={"dir": str(tmp_path / "export")})
    with pytest.raises(InputError, match=message):
        train(config.replace(**sections))


def test_a_branch_does_not_give_trained_rows_to_other_tokens(tmp_path):
    base = source(tmp_path, "tied")
    train(job(tmp_path, base, lora={"train_tokens": [3]}))
    branch = job(
        tmp_path / "2", base, lora={"train_tokens": [9]}, checkpoint={"branch_from": f"{tmp_path}/run"}
    )
    with pytest.raises(InputError, match="the rows of other tokens"):
        train(branch)


def test_samples_stop_at_the_sources_end_tokens_too(tmp_path):
    base = source(tmp_path, "untied")
    logits = transformers.AutoModelForCausalLM.from_pretrained(base)(torch.tensor([[97, 98]])).logits
    assert Trainer(job(tmp_path, base)).generate("ab", max_tokens=2)
    stops = {"eos_token_id": [256, int(logits[0, -1].argmax())]}
    (tmp_path / "source/generation_config.json").write_text(json.dumps(stops))
    trainer = Trainer(job(tmp_path, base))
    assert trainer.generate("ab", max_tokens=2) == ""
    with pytest.raises(InputError, match="must be text, not list"):
        trainer.generate([[user("a")]])
    with pytest.raises(InputError, match="top_k would have no effect"):
        trainer.generate("a", top_k=3)
