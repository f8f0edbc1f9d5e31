import peft
import pytest
import torch
import transformers

from meshwright import Data
from meshwright.errors import InputError
from meshwright.models.language.provider import ModelOptions
from meshwright.models.transformers.provider import TransformersProvider
from meshwright.runtime.shards import Shard
from meshwright.train.trainer import Trainer
from meshwright.weights.source import open_source
from tests.support import assert_same_run, run_command, train
from tests.weights import tiny

MODELS = {
    "gpt2": {},
    "gpt_neox": {},
    "gemma2": {"head_dim": 8, "sliding_window": 5, "final_logit_softcapping": 2.0},
    "mixtral": {},
    "bloom": {},
    "mamba": {},
}
TRANSFORMERS = {"implementation": "transformers"}


def provider_of(folder):
    source = open_source(str(folder))
    return TransformersProvider(source.config, source, ModelOptions(), {})


@pytest.mark.parametrize("name", MODELS)
def test_a_pretrained_model_starts_where_transformers_does(tmp_path, name):
    """Which it would not if rotary or other computed buffers were left as the meta device made them."""
    source = tiny.save_model(tmp_path / "source", name, **MODELS[name])
    expected = tiny.load_model(source, attn_implementation="eager")(tiny.IDS).logits
    torch.testing.assert_close(tiny.logits(tiny.job(tmp_path, source, model=TRANSFORMERS)), expected)


@pytest.mark.parametrize("name", MODELS)
def test_packed_documents_stay_apart_or_packing_is_turned_off(tmp_path, name, caplog):
    source = tiny.save_model(tmp_path / "source", name, **MODELS[name])
    with Trainer(
        tiny.job(tmp_path, source, model=TRANSFORMERS, data={"pack": True, "seq_len": 32})
    ) as trainer:
        loss = trainer.evaluate()["eval/loss"]
    assert trainer.config.data.pack == (name != "bloom")
    assert (trainer.config.data.overlong == "split") != trainer.config.data.pack
    assert ("packing is off" in caplog.text) != trainer.config.data.pack
    assert loss == pytest.approx(-tiny.log_probs(tiny.load_model(source)).mean().item(), rel=1e-5)


def test_weights_saved_without_the_head_or_its_prefix_load(tmp_path):
    model = tiny.load_model(tiny.save_model(tmp_path / "whole", "gpt2"))
    model.transformer.save_pretrained(tmp_path / "body")
    torch.testing.assert_close(tiny.logits(tiny.job(tmp_path, tmp_path / "body")), model(tiny.IDS).logits)


def test_new_weights_follow_the_models_own_scheme():
    config = {"model_type": "gpt2", **tiny.GPT2, "n_embd": 128, "initializer_range": 0.02}
    provider = TransformersProvider(config, None, ModelOptions(), config)
    reference = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    for name, theirs in reference.named_parameters():
        ours = Shard(name, tuple(theirs.shape), (0,) * theirs.ndim, torch.empty_like(theirs))
        provider.initialize(ours, seed=0)
        torch.testing.assert_close(torch.std_mean(ours.local), torch.std_mean(theirs), rtol=0.1, atol=1e-3)


@pytest.mark.parametrize(
    ("nproc", "sections"),
    [
        (3, {"train": {"recompute": "full"}}),
        (4, {"distributed": {"dp_replicate": 2}, "lora": {"rank": 2}, "train": {"recompute": "selective"}}),
    ],
    ids=["fsdp", "hsdp-lora"],
)
def test_a_new_model_is_the_same_run_when_sharded(tmp_path, nproc, sections):
    model = {"config": {"model_type": "gpt2", **tiny.GPT2}}
    assert_same_run(tiny.job(tmp_path, None, model=model, **sections), nproc, steps=2)


def test_dropout_acts_in_training(tmp_path):
    source = tiny.save_model(tmp_path / "source", "gpt2")
    lines = train(tiny.job(tmp_path, source, optimizer={"lr": 0}))
    assert lines[0]["loss"] != pytest.approx(lines[-1]["eval/loss"], rel=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "mamba"])
def test_greedy_text_is_that_of_transformers(tmp_path, name):
    source = tiny.save_model(tmp_path / "source", name, **MODELS[name] | {"vocab_size": 256})
    train(tiny.job(tmp_path, source, optimizer={"lr": 0}, data={"tokenizer": "bytes"}))
    model, ids = tiny.load_model(source), list(b"hi")
    for _ in range(8):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    options = "--prompt", "hi", "--max-tokens", 8, "--temperature", 0
    status, output = run_command("generate", tmp_path / "run", *options)
    assert status == 0
    assert bytes(ids[2:]).decode(errors="replace") in output


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2", "n_layers": 2}, "did you mean n_layer"),
        ({"model_type": "gpt2", "attn_implementation": "someone/kernel"}, "not a key"),
        ({"model_type": "gpt2", "n_embd": 30, "n_head": 4}, "cannot build"),
        ({"model_type": "gpt2", "n_embd": "wide"}, "n_embd"),
        ({"model_type": "gpt2", "quantization_config": {"bits": 4}}, "quantized"),
        ({"model_type": "gpt22"}, "did you mean gpt2"),
        ({"model_type": "t5"}, "not a causal language model"),
    ],
)
def test_an_unusable_config_is_refused_by_cause(config, message):
    with pytest.raises(InputError, match=message):
        TransformersProvider(config, None, ModelOptions(), config)


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    with pytest.raises(InputError, match="see later ones"):
        Trainer(tiny.job(tmp_path, tiny.save_model(tmp_path / "source", "bert")))


def test_a_models_own_code_is_never_run(tmp_path):
    source = tiny.save_model(tmp_path / "source", "gpt2")
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tiny.edit_config(source, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert provider_of(source).describe() == "Transformers' GPT2LMHeadModel"
    tiny.edit_config(source, model_type="own")
    with pytest.raises(InputError, match="own code is never run"):
        provider_of(source)
    assert not (tmp_path / "ran").exists()


def test_padding_on_the_left_is_refused_by_a_model_that_runs_on_rows(tmp_path):
    source = tiny.save_model(tmp_path / "source", "bloom", **MODELS["bloom"])
    row = {"input_ids": torch.tensor([0, 5, 6]), "attention_mask": torch.tensor([0, 1, 1])}
    job = {
        "run": {"dir": str(tmp_path / "run")},
        "model": {"source": str(source)},
        "data": {"tokenizer": "bytes", "seq_len": 8},
    }
    with Trainer(job, data=Data(eval=[row])) as trainer, pytest.raises(InputError, match="pad on the right"):
        trainer.evaluate()


def test_every_adapter_of_mamba_learns_and_peft_takes_them(tmp_path):
    source = tiny.save_model(tmp_path / "source", "mamba")
    train(tiny.job(tmp_path, source, lora={"rank": 2}, export={"dir": str(tmp_path / "out")}))
    adapted = peft.PeftModel.from_pretrained(tiny.load_model(source), tmp_path / "out")
    assert all([weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name] or [False])
