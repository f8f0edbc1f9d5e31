import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from meshwright.checkpoint.store import find_checkpoint
from meshwright.errors import InputError, RunError
from meshwright.export import folder
from meshwright.export import run as export
from meshwright.export.run import export_run
from meshwright.launch.local import launch
from meshwright.models.provider import ModelProvider
from meshwright.runtime.session import start_runtime
from meshwright.tasks.language import LanguageTask
from meshwright.train.trainer import Trainer
from meshwright.weights.mappers import Chain, Rename, Transpose
from tests.support import SPARSE, run_command, tiny_job, train
from tests.weights import tiny

STILL = {"optimizer": {"lr": 0}, "train": {"steps": 1}}


def weights(path):
    return {key: value for file in path.glob("*.safetensors") for key, value in load_file(file).items()}


def document(path, name="config"):
    return json.loads((path / f"{name}.json").read_text())


def assert_round_trip(source, out):
    torch.testing.assert_close(weights(out), weights(source), rtol=0, atol=0)
    assert torch.equal(tiny.log_probs(tiny.load_model(out)), tiny.log_probs(tiny.load_model(source)))


def assert_same_loss(model, lines):
    assert lines[-1]["eval/loss"] < lines[0]["loss"] - 0.01
    assert -tiny.log_probs(model).mean().item() == pytest.approx(lines[-1]["eval/loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "implementation"),
    [*((family, "builtin") for family in tiny.FAMILIES), ("gpt2", "auto"), ("mixtral", "transformers")],
)
def test_unchanged_weights_come_back_bit_exact(tmp_path, name, implementation, monkeypatch):
    monkeypatch.setattr(export, "MAX_FILE_BYTES", 20_000)
    source = tiny.save_model(tmp_path / "source", name, torch.bfloat16)
    train(tiny.job(tmp_path, source, model={"implementation": implementation}, **STILL))
    out = export_run(tmp_path / "run", tmp_path / "out")
    assert_round_trip(source, out)
    assert len(set(document(out, "model.safetensors.index")["weight_map"].values())) > 1
    assert document(out)["dtype"] == document(out)["torch_dtype"] == "bfloat16"


def fit_in_small_files(configs):
    export.MAX_FILE_BYTES = 20_000
    with start_runtime(configs[0]) as runtime:
        for config in configs:
            Trainer(config, runtime=runtime).fit()


@pytest.mark.parametrize(
    ("families", "layout", "nproc"),
    [(list(tiny.FAMILIES), {"tp": 2, "pp": 2}, 4), (["qwen3_moe", "mixtral"], {"ep": 2}, 2)],
    ids=["tp-pp", "ep"],
)
def test_the_ranks_of_a_split_run_export_it_bit_exact(tmp_path, families, layout, nproc):
    configs = [
        tiny.job(
            tmp_path / name,
            tiny.save_model(tmp_path / name / "source", name),
            distributed=layout,
            export={"dir": str(tmp_path / name / "out")},
            **STILL,
        )
        for name in families
    ]
    launch(fit_in_small_files, nproc, configs)
    for name in families:
        assert_round_trip(tmp_path / name / "source", tmp_path / name / "out")


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("llama", {"also_train": ["embed_tokens", "input_layernorm"]}),
        ("qwen3", {"targets": ["layers.0.*.q_proj", "down_proj"], "also_train": ["lm_head"]}),
        ("qwen3_moe", {}),
        ("mixtral", {"also_train": ["mlp.gate"]}),
        ("gpt2", {"alpha": 2.5, "also_train": ["ln_f.bias", "lm_head"]}),
    ],
)
def test_an_adapter_gives_the_runs_loss_in_peft_and_merged(tmp_path, name, lora):
    source = tiny.save_model(tmp_path / "source", name)
    lines = train(tiny.job(tmp_path, source, lora=lora))
    assert run_command("export", tmp_path / "run", tmp_path / "adapter")[0] == 0
    assert_same_loss(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), lines)
    assert run_command("export", tmp_path / "run", tmp_path / "merged", "--merge")[0] == 0
    assert_same_loss(tiny.load_model(tmp_path / "merged"), lines)


def test_frozen_weights_that_no_checkpoint_holds_are_drawn_again(tmp_path):
    lines = train(tiny.job(tmp_path, None, model={"config": tiny.SIZES}, lora={}))
    with pytest.raises(InputError, match="--merge"):
        export_run(tmp_path / "run", tmp_path / "out")
    assert_same_loss(tiny.load_model(export_run(tmp_path / "run", tmp_path / "out", merge=True)), lines)


@pytest.mark.parametrize("config", [tiny.SIZES, {"model_type": "gpt2", **tiny.GPT2, "eos_token_id": 7}])
def test_a_new_model_and_the_byte_tokenizer_agree_on_the_stop_token(tmp_path, config):
    lines = train(tiny.job(tmp_path, None, model={"config": config}, data={"tokenizer": "bytes"}))
    out = export_run(tmp_path / "run", tmp_path / "out")
    model, tokenizer = tiny.load_model(out), transformers.AutoTokenizer.from_pretrained(out)
    assert_same_loss(model, lines)
    assert tokenizer("né").input_ids == list("né".encode())
    assert model.config.eos_token_id == model.generation_config.eos_token_id == tokenizer.eos_token_id == 256
    assert model.config.bos_token_id is None


def test_the_sources_generation_settings_and_the_jobs_template_are_kept(tmp_path):
    source = tiny.save_model(tmp_path / "source")
    transformers.GenerationConfig(eos_token_id=[9, 256], do_sample=True, top_k=3).save_pretrained(source)
    train(tiny.job(tmp_path, source, data={"tokenizer": "bytes", "chat_template": "plain"}, **STILL))
    out = export_run(tmp_path / "run", tmp_path / "out")
    generation = transformers.GenerationConfig.from_pretrained(out)
    assert (generation.top_k, generation.eos_token_id, document(out)["eos_token_id"]) == (
        3,
        [256, 9],
        [256, 9],
    )
    turn = [{"role": "user", "content": "hi"}]
    assert "user:\nhi" in transformers.AutoTokenizer.from_pretrained(out).apply_chat_template(
        turn, tokenize=False
    )


def test_a_reader_of_either_spelling_finds_the_rope_base(tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
    source = tiny.save_model(tmp_path / "source", rope_parameters=rope)
    train(tiny.job(tmp_path, source, **STILL))
    out = export_run(tmp_path / "run", tmp_path / "out")
    assert document(out)["rope_parameters"] == rope
    tiny.edit_config(out, without=["rope_parameters"])
    assert_round_trip(source, out)


def test_rounding_that_loses_what_was_learned_is_reported(tmp_path, caplog):
    source = tiny.save_model(tmp_path / "source", dtype=torch.bfloat16)
    train(tiny.job(tmp_path, source, optimizer={"lr": 1e-5}))
    export_run(tmp_path / "run", tmp_path / "out", dtype="float32")
    assert "Rounding" not in caplog.text
    export_run(tmp_path / "run", tmp_path / "out")
    assert "--dtype float32" in caplog.text


def test_a_balancing_bias_is_refused_before_training_and_after(tmp_path):
    config = tiny_job(tmp_path / "run", SPARSE, model={"balancing": "bias"}, train={"steps": 1})
    with pytest.raises(InputError, match="balancing bias"):
        train(config.replace(export={"dir": str(tmp_path / "out")}))
    assert not list(tmp_path.glob("run/checkpoints/*"))
    train(config)
    status, output = run_command("export", tmp_path / "run", tmp_path / "out")
    assert (status, "balancing bias" in output, (tmp_path / "out").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"lora": {}, "model": {"config": {"rope_theta": 50.0}}}, "rope_theta.*--merge"),
        ({"lora": {"also_train": ["q_proj.bias"]}}, "q_proj.*--merge"),
        ({"export": {"merge": True}}, "nothing to merge"),
    ],
)
def test_an_export_that_would_fail_is_refused_before_training(tmp_path, sections, message):
    sections = sections | {"export": {"dir": str(tmp_path / "out"), **sections.get("export", {})}}
    with pytest.raises(InputError, match=message):
        train(tiny.job(tmp_path, tiny.save_model(tmp_path / "source"), **sections))
    assert not list(tmp_path.glob("run/checkpoints/*"))


def test_an_adapter_on_a_branch_of_another_run_must_be_merged(tmp_path):
    source = tiny.save_model(tmp_path / "source")
    train(tiny.job(tmp_path, source))
    branch = {"branch_from": str(tmp_path / "run"), "branch_optimizer": False}
    lines = train(tiny.job(tmp_path, source, run={"dir": str(tmp_path / "next")}, lora={}, checkpoint=branch))
    with pytest.raises(InputError, match="differ from the source"):
        export_run(tmp_path / "next", tmp_path / "out")
    assert_same_loss(tiny.load_model(export_run(tmp_path / "next", tmp_path / "out", merge=True)), lines)


def test_a_failed_export_leaves_the_earlier_one_and_nothing_else(tmp_path, monkeypatch):
    source = tiny.save_model(tmp_path / "source")
    train(tiny.job(tmp_path, source, **STILL))
    out = export_run(tmp_path / "run", tmp_path / "exports" / "out")

    def full_disk(path, tensors):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(folder, "write_tensors", full_disk)
    with pytest.raises(RunError, match="No space"):
        export_run(tmp_path / "run", out, dtype="float16")
    assert list(out.parent.iterdir()) == [out]
    assert_round_trip(source, out)


def test_a_folder_with_other_files_is_never_replaced(tmp_path):
    source = tiny.save_model(tmp_path / "source")
    train(tiny.job(tmp_path, source, **STILL))
    out = export_run(tmp_path / "run", tmp_path / "out")
    (out / "README.md").write_text("mine")
    for taken in (out, source, tmp_path / "run", out / "README.md"):
        with pytest.raises(InputError, match=r"no export of this run|is a file"):
            export_run(tmp_path / "run", taken)
    assert (out / "README.md").read_text() == "mine"


class Bigrams(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.empty(256, 260))

    def forward(self, input_ids, targets, **_):
        logits, targets = self.table[input_ids].flatten(0, 1), torch.as_tensor(targets).flatten().long()
        return {"loss_sum": torch.nn.functional.cross_entropy(logits, targets, reduction="sum")}


class BigramProvider(ModelProvider):
    def build(self, stage, runtime):
        return Bigrams()

    def initialize(self, shard, seed):
        shard.local.zero_()

    def mapper(self):
        return Chain(Transpose("theirs"), Rename("theirs", "table"))


def test_a_users_provider_exports_through_the_inverse_of_its_mapper(tmp_path):
    with Trainer(
        tiny.job(tmp_path, None, export={"dir": str(tmp_path / "out")}),
        model=BigramProvider(),
        task=LanguageTask(),
    ) as trainer:
        trainer.fit()
    trained = find_checkpoint(tmp_path / "run").read("model/table")
    torch.testing.assert_close(weights(tmp_path / "out"), {"theirs": trained.T}, rtol=0, atol=0)
