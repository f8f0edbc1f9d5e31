"""Whole post-training runs: resuming, exporting, the commands, and what is refused."""

import json
import math
import shutil

import peft
import pytest
import torch
import transformers

from meshwright import Config, InputError, Trainer
from meshwright.checkpoint.store import find_checkpoint
from meshwright.config import dump_config, load_config
from meshwright.data.tokenizers.bytes import ByteTokenizer
from meshwright.observe.history import read_history
from meshwright.tools.report.charts import draw
from meshwright.tools.report.runs import read_runs
from tests.data.samples import save_tokenizer
from tests.reference import saved_model
from tests.support import DENSE, curve, run_command, tiny_job, train, write_rows
from tests.tasks import definitions

SMALL = DENSE | {"num_hidden_layers": 2}
GPT2 = {"model_type": "gpt2", "vocab_size": 257, "n_embd": 24, "n_layer": 2, "n_head": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, arch in {"model": SMALL, "other": SMALL | {"hidden_size": 36}, "gpt2": GPT2}.items():
        saved_model(folder / name, arch)
        ByteTokenizer().save(folder / name)
    for task in definitions.LOSSES:
        write_rows(folder / f"{task}.jsonl", definitions.rows_for(task, 20))
    return folder


def job(folder, run, task, model="model", **sections):
    rows, teacher = (
        str(folder / f"{task}.jsonl"),
        {"teacher": str(folder / "other")} if task == "distill" else {},
    )
    return tiny_job(
        run,
        model={"source": str(folder / model), "config": {}},
        data={"train": rows, "eval": rows, "shuffle": False},
        task={"name": task, **teacher},
        train={"steps": 4},
    ).replace(**sections)


@pytest.mark.parametrize(
    ("task", "sections", "layout", "logged"),
    [
        ("dpo", {"lora": {"also_train": ["*norm"]}}, {"dp_shard": 2}, "accuracy"),
        ("kto", {"optimizer": {"lr": 1e-2}}, {"pp": 2}, "kl"),
        ("reward", {"lora": {}}, {"cp": 2}, "margin"),
        ("distill", {}, {"tp": 2}, "divergence"),
    ],
)
def test_a_resume_in_another_layout_keeps_the_frozen_model(folder, tmp_path, task, sections, layout, logged):
    whole = train(job(folder, tmp_path / "whole", task, **sections))
    parts = job(folder, tmp_path / "parts", task, **sections)
    train(parts.replace(train={"stop_at": 2}))
    found = train(parts.replace(distributed=layout), 2)
    assert curve(found, "loss", "grad_norm", logged) == pytest.approx(
        curve(whole, "loss", "grad_norm", logged), rel=1e-4, abs=1e-6
    )
    assert found[-1][f"eval/{logged}"] == pytest.approx(whole[-1][f"eval/{logged}"], rel=1e-4, abs=1e-6)
    charts = dict(draw(read_runs([tmp_path / "whole"])))
    assert {logged, f"eval/{logged}"} <= {trace["name"] for trace in charts[logged]["data"]}


@pytest.mark.parametrize("lora", [{}, {"lora": {}}])
def test_the_reference_of_a_branch_is_the_checkpoint(folder, tmp_path, lora):
    train(job(folder, tmp_path / "first", "dpo", optimizer={"lr": 0.05}, **lora))
    branch = job(
        folder, tmp_path / "second", "dpo", checkpoint={"branch_from": str(tmp_path / "first")}, **lora
    )
    assert train(branch)[0]["loss"] == pytest.approx(math.log(2), abs=1e-7)


def test_dropout_is_off_and_a_model_does_not_diverge_from_itself(folder, tmp_path):
    assert train(job(folder, tmp_path / "dpo", "dpo", "gpt2"))[0]["loss"] == pytest.approx(
        math.log(2), abs=1e-7
    )
    for kind in ("forward", "reverse", "jsd"):
        same = job(folder, tmp_path, "distill", "other").replace(task={"divergence": kind})
        assert Trainer(same).evaluate()["eval/divergence"] == 0


@pytest.mark.parametrize(("model", "lora"), [("model", {}), ("gpt2", {}), ("model", {"lora": {}})])
def test_a_reward_models_export_gives_the_runs_scores_in_a_padded_batch(folder, tmp_path, model, lora):
    """These texts end in the tokenizer's only special token, which therefore cannot be the padding."""
    rows = [{"prompt": "Q" * n, "chosen": " yes" * n, "rejected": " no"} for n in (1, 2, 3)]
    path, out = write_rows(tmp_path / "rows.jsonl", rows), str(tmp_path / "export")
    config = job(folder, tmp_path / "run", "reward", model, data={"train": path, "eval": path}, **lora)
    with Trainer(config) as trainer:
        trainer.fit()
        scores = torch.cat(trainer.predict())
    assert run_command("export", tmp_path / "run", out)[0] == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    options = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id} if lora else {}
    loaders = [peft.AutoPeftModelForSequenceClassification] if lora else []
    if not (lora and transformers.__version__.startswith("5.6.")):  # It drops an adapter's score layer.
        loaders.append(transformers.AutoModelForSequenceClassification)
    ids = [
        [*tokenizer.encode(row["prompt"] + row[key]), 256] for row in rows for key in ("chosen", "rejected")
    ]
    for loader in loaders:
        exported = loader.from_pretrained(out, **options).eval()
        found = exported(**tokenizer.pad({"input_ids": ids}, return_tensors="pt")).logits[:, 0]
        torch.testing.assert_close(found, scores, rtol=1e-4, atol=1e-5)
    assert "reward model" in run_command("generate", tmp_path / "run")[1]
    if not lora:  # Training goes on from the export, with its score layer.
        again = config.replace(run={"dir": str(tmp_path / "again")}, model={"source": out})
        torch.testing.assert_close(torch.cat(Trainer(again).predict()), scores)


def test_a_reward_model_branches_from_a_causal_run(folder, tmp_path):
    train(job(folder, tmp_path / "first", "dpo"))
    assert train(
        job(folder, tmp_path / "second", "reward", checkpoint={"branch_from": str(tmp_path / "first")})
    )


def test_a_changed_teacher_is_refused_on_a_resume_and_by_eval(folder, tmp_path):
    teacher = shutil.copytree(folder / "other", tmp_path / "teacher")
    config = job(folder, tmp_path / "run", "distill").replace(task={"teacher": str(teacher)})
    train(config.replace(train={"stop_at": 1}))
    saved_model(teacher, SMALL | {"hidden_size": 36, "initializer_range": 0.3})
    with pytest.raises(InputError, match=r'task\.teacher: was "sha256'):
        train(config)
    status, output = run_command("eval", tmp_path / "run")
    assert status == 2 and "another frozen model (task.teacher: was sha256" in output
    assert run_command("eval", tmp_path / "run", "checkpoint.allow_changes=true")[0] == 0


def test_a_branch_that_continues_with_another_task_takes_its_start_as_the_reference(folder, tmp_path):
    first = job(folder, tmp_path / "first", "kto", optimizer={"lr": 0.05})
    train(first.replace(train={"stop_at": 2}))
    fork = {"branch_from": str(tmp_path / "first"), "branch_mode": "continue"}
    second = job(folder, tmp_path / "second", "dpo", checkpoint=fork)
    train(second.replace(train={"stop_at": 3}))
    lines = [line for line in train(second) if line["step"] > 2]
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-7) != lines[1]["loss"]
    train(first)
    with pytest.raises(InputError, match="the reference model: was step 2"):
        Trainer(second).evaluate()


def test_a_branch_keeps_the_seed_that_drew_its_reference(folder, tmp_path):
    first = job(folder, tmp_path / "first", "dpo").replace(model={"source": None, "config": SMALL})
    train(first.replace(train={"stop_at": 1}))
    fork = {"branch_from": str(tmp_path / "first"), "branch_mode": "continue"}
    with pytest.raises(InputError, match="seed=5 would draw another reference"):
        train(first.replace(run={"dir": str(tmp_path / "second")}, checkpoint=fork, train={"seed": 5}))


def test_a_run_with_an_own_task_on_pairs_opens_again(folder, tmp_path):
    own = job(folder, tmp_path, "dpo", code={"task": "meshwright:DPOTask"}).replace(task={"name": "language"})
    loss = train(own)[-1]["eval/loss"]
    assert json.loads(run_command("eval", tmp_path)[1])["eval/loss"] == pytest.approx(loss)


def test_a_model_is_not_evaluated_against_itself(folder):
    status, output = run_command("eval", folder / "model", "task.name=dpo", f"data.eval={folder}/dpo.jsonl")
    assert status == 2 and "add task.reference" in output


def test_muon_leaves_the_score_layer_to_adamw(folder, tmp_path):
    train(job(folder, tmp_path, "reward", optimizer={"name": "muon"}, train={"steps": 1}))
    assert any("score.weight" in key and "exp_avg_sq" in key for key in find_checkpoint(tmp_path).under(""))


def test_a_reward_export_without_a_tokenizer_takes_no_token_for_padding(tmp_path):
    saved_model(tmp_path / "model", SMALL)
    write_rows(tmp_path / "reward.jsonl", [{"prompt_ids": [5], "chosen_ids": [7, 0], "rejected_ids": [8]}])
    export = {"dir": str(tmp_path / "export")}
    with Trainer(job(tmp_path, tmp_path / "run", "reward", train={"steps": 1}, export=export)) as trainer:
        trainer.fit()
        chosen = trainer.predict()[0][0]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "export")
    torch.testing.assert_close(model(torch.tensor([[5, 7, 0]])).logits[0, 0], chosen, rtol=1e-4, atol=1e-5)


def test_a_teacher_with_as_many_other_tokens_is_refused(folder, tmp_path):
    teacher = shutil.copytree(folder / "other", tmp_path / "teacher")
    tokens = json.loads((teacher / "tokenizer.json").read_text())
    tokens["model"]["vocab"] |= {"a": 98, "b": 97}
    (teacher / "tokenizer.json").write_text(json.dumps(tokens))
    with pytest.raises(InputError, match="2 ids differ, and 97 is 'b' there and 'a' here"):
        Trainer(job(folder, tmp_path, "distill").replace(task={"teacher": str(teacher)}))


def test_a_student_from_scratch_takes_the_teachers_tokenizer(tmp_path):
    _, tokenizer = save_tokenizer(tmp_path / "teacher")
    saved_model(tmp_path / "teacher", SMALL | {"vocab_size": tokenizer.vocab_size})
    config = tiny_job(
        tmp_path / "run",
        {key: value for key, value in SMALL.items() if key != "vocab_size"},
        task={"name": "distill", "teacher": str(tmp_path / "teacher")},
    )
    assert Trainer(config).config.model.config["vocab_size"] == tokenizer.vocab_size


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"task": {"beta": 0.1}}, "beta would have no effect on language; it is for dpo and kto"),
        ({"task": {"name": "reward", "reference": "x"}}, "reference would have no effect on reward"),
        ({"task": {"name": "dpo", "label_smoothing": 0.1}}, "task.label_smoothing is not a setting"),
        ({"task": {"name": "distill"}}, "distill needs a teacher"),
        (
            {"task": {"name": "distill", "teacher": "./none"}},
            "task.teacher='./none': there is no such folder",
        ),
        ({"task": {"name": "kto"}, "train": {"global_batch_size": 1}}, "must be 2 or more"),
        ({"task": {"name": "dpo"}, "code": {"task": "meshwright:DPOTask"}}, "no effect with your own task"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(sections, message):
    with pytest.raises(InputError, match=message):
        Trainer(tiny_job(**sections))


def test_defaults_follow_the_task_and_survive_a_dump(tmp_path):
    dpo = Config().replace(task={"name": "dpo"})
    assert (dpo.optimizer.lr, dpo.data.pack, dpo.task.beta) == (1e-6, False, 0.1)
    assert dpo.replace(task={"name": "reward"}).optimizer.lr == 1e-4
    assert dpo.replace(optimizer={"lr": 3e-4}).optimizer.lr == 3e-4
    (tmp_path / "job.toml").write_text(dump_config(dpo))
    assert load_config(tmp_path / "job.toml").model_dump(exclude={"code"}) == dpo.model_dump(exclude={"code"})


@pytest.mark.parametrize("task", definitions.LOSSES)
def test_each_starter_trains_and_is_planned(tmp_path, task):
    assert run_command("init", tmp_path, "--task", task)[0] == 0
    short = ["train.steps=3", "train.global_batch_size=4", "data.eval_fraction=0.0005"]
    status, output = run_command("train", tmp_path / "job.toml", *short)
    assert (status, len(list(read_history(tmp_path / "run")))) == (0, 3), output
    status, output = run_command(
        "plan", tmp_path / "job.toml", "--gpus", 2, "--hardware", "h100", "--trace", "--json"
    )
    assert status == 0, output
    (row,) = json.loads(output)
    assert row["estimated_memory_bytes"] == pytest.approx(row["memory_bytes"], rel=0.15)


@pytest.mark.parametrize("task", ["kto", "distill"])
def test_a_shrunk_job_verifies(folder, tmp_path, task):
    (tmp_path / "job.toml").write_text(dump_config(job(folder, tmp_path, task)))
    status, output = run_command("verify", tmp_path / "job.toml", "--shrink", "--steps", 2)
    assert status == 0, output
