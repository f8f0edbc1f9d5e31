"""Export, `eval` and `generate` use the model and the step that were trained, whatever happened since."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from meshwright import Trainer
from meshwright.data.tokenizers.load import load_tokenizer
from meshwright.errors import InputError
from meshwright.export.run import export_run
from meshwright.job.stored import KEPT
from tests.export.test_export import assert_same_loss, document, weights
from tests.support import run_command, stored_tensors, train
from tests.weights import tiny

ROPE = {"rope_type": "default", "rope_theta": 3.0}


def loss_of(*arguments):
    status, output = run_command("eval", *arguments)
    assert status == 0, output
    return json.loads(output.splitlines()[-1])["eval/loss"]


def text_of(*arguments):
    status, output = run_command("generate", *arguments, "--prompt", "hi", "--max-tokens", 6)
    assert status == 0, output
    return output


def source_with_tokenizer(folder, *arguments, **keys):
    load_tokenizer("bytes").save(tiny.save_model(folder, *arguments, **keys))
    return folder


@pytest.mark.parametrize("lora", [{}, {"lora": {"rank": 2}}], ids=["full", "lora"])
def test_an_edit_of_the_base_changes_nothing(tmp_path, lora):
    source, run = source_with_tokenizer(tmp_path / "source"), tmp_path / "run"
    job = tiny.job(tmp_path, source, **lora)
    lines, text, tokenizer = train(job), text_of(run), (source / "tokenizer.json").read_text()
    tiny.edit_config(source, rope_parameters=ROPE)
    (source / "tokenizer.json").write_text("{}")
    assert (loss_of(run), text_of(run)) == (pytest.approx(lines[-1]["eval/loss"], rel=1e-6), text)
    out = export_run(run, tmp_path / "out", merge=bool(lora))
    assert_same_loss(tiny.load_model(out), lines)
    assert json.loads((out / "tokenizer.json").read_text()) == json.loads(tokenizer)

    (source / "tokenizer.json").write_text(tokenizer)
    with Trainer(job) as trainer, pytest.raises(InputError, match="model rope: was"):
        trainer.evaluate()
    with Trainer(job.replace(model={"files": str(run / KEPT)})) as trainer:
        assert trainer.evaluate()["eval/loss"] == pytest.approx(lines[-1]["eval/loss"], rel=1e-6)
    shutil.rmtree(run / KEPT)  # As in a run of the first release.
    with pytest.raises(InputError, match="is not the one that"):
        export_run(run, tmp_path / "other")


@pytest.mark.parametrize("implementation", ["builtin", "transformers"])
def test_a_full_fine_tune_needs_no_base(tmp_path, implementation):
    source, run = source_with_tokenizer(tmp_path / "source", dtype=torch.bfloat16), tmp_path / "run"
    lines = train(tiny.job(tmp_path, source, model={"implementation": implementation}))
    expected, text = weights(export_run(run, tmp_path / "before")), text_of(run)
    shutil.rmtree(source)
    torch.testing.assert_close(weights(export_run(run, tmp_path / "after")), expected, rtol=0, atol=0)
    assert (loss_of(run), text_of(run)) == (pytest.approx(lines[-1]["eval/loss"], rel=1e-6), text)


def test_a_moved_base_can_be_named(tmp_path):
    source, run = source_with_tokenizer(tmp_path / "source"), tmp_path / "run"
    lines, text = train(tiny.job(tmp_path, source, lora={"rank": 2})), text_of(run)
    moved = source.rename(tmp_path / "moved")
    status, output = run_command("export", run, tmp_path / "out")
    assert (status, "--source" in output) == (2, True)
    assert run_command("export", run, tmp_path / "out", "--source", moved)[0] == 0
    assert document(tmp_path / "out", "adapter_config")["base_model_name_or_path"] == str(moved)
    assert loss_of(run, "--source", moved) == pytest.approx(lines[-1]["eval/loss"], rel=1e-6)
    assert text_of(run, "--source", moved) == text
    other = tiny.save_model(tmp_path / "other", seed=1)
    assert run_command("export", run, tmp_path / "out", "--source", other)[0] == 2


@pytest.mark.parametrize(
    ("implementation", "changes"),
    [
        ("builtin", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
        ("builtin", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "max_position_embeddings": 16}),
        (
            "transformers",
            {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}, "max_position_embeddings": 16},
        ),
    ],
)
def test_an_extended_context_is_exported_with_both_its_lengths(tmp_path, implementation, changes):
    source = tiny.save_model(tmp_path / "source", max_position_embeddings=4)
    job = tiny.job(tmp_path, source, model={"implementation": implementation, "config": changes})
    train(job.replace(train={"stop_at": 1}))
    lines, out = train(job), export_run(tmp_path / "run", tmp_path / "out")
    config = document(out)
    assert config["max_position_embeddings"] == 16
    for spelling in ("rope_scaling", "rope_parameters"):
        assert (config[spelling]["original_max_position_embeddings"], config[spelling]["factor"]) == (4, 4)
    assert_same_loss(tiny.load_model(out), lines)


def test_a_tied_head_that_differs_in_its_last_row_is_refused(tmp_path):
    source = tiny.save_model(tmp_path / "source", vocab_size=5000)
    tensors = weights(source)
    for path in source.glob("model*"):
        path.unlink()
    head = tensors["model.embed_tokens.weight"].clone()
    head[-1, -1] += 1
    save_file(tensors | {"lm_head.weight": head}, source / "model.safetensors")
    with pytest.raises(InputError, match="which its config ties"):
        train(tiny.job(tmp_path, source))


def test_a_branch_does_not_rescale_its_adapters_unasked(tmp_path):
    job = tiny.job(tmp_path, tiny.save_model(tmp_path / "source"), lora={"rank": 2, "alpha": 4})
    train(job)
    branch = job.replace(run={"dir": str(tmp_path / "branch")}, checkpoint={"branch_from": job.run.dir})
    with pytest.raises(InputError, match=r"lora.alpha=8 would rescale the adapters .* use 4"):
        train(branch.replace(lora={"alpha": 8}))
    assert len(train(branch.replace(lora={"alpha": 8}, checkpoint={"allow_changes": True}))) == 2


def test_the_best_step_or_a_numbered_one_can_be_exported(tmp_path, caplog):
    source, run, out = tiny.save_model(tmp_path / "source"), tmp_path / "run", tmp_path / "out"
    (held_out := tmp_path / "held.jsonl").write_text(json.dumps({"input_ids": tiny.IDS[0].flip(0).tolist()}))
    job = tiny.job(
        tmp_path,
        source,
        data={"eval": str(held_out)},
        train={"steps": 5, "eval_every": 1},
        optimizer={"lr": 0.1},
        checkpoint={"keep_best": True, "keep": 1},
        export={"dir": str(out), "checkpoint": 1},
    )
    lines = train(job)
    best = min(lines, key=lambda line: line["eval/loss"])["step"]
    assert best in (3, 4)

    def exported_step():
        step = document(out, "meshwright_export")["step"]
        saved = stored_tensors(run / f"checkpoints/step-{step:06d}")["model/model.norm.weight"]
        assert torch.equal(load_file(out / "model.safetensors")["model.norm.weight"], saved)
        return step

    assert exported_step() == 1
    train(job.replace(export={"checkpoint": "best"}))
    assert exported_step() == best
    export_run(run, out)
    assert (exported_step(), f"step {best} had the lowest" in caplog.text) == (5, True)
    assert (run_command("export", run, out, "--checkpoint", 1)[0], exported_step()) == (0, 1)
    for choice, message in ((2, "was not kept"), (6, "beyond")):
        with pytest.raises(InputError, match=message):
            train(job.replace(export={"checkpoint": choice}))
    assert run_command("export", run, out, "--checkpoint", "first")[0] == 2
