"""What a release stored must go on as that release would have. make.py made the runs."""

import json
import shutil
import zlib
from pathlib import Path

import pytest
import torch.nn.functional as F

import meshwright as mw
from meshwright.checkpoint.store import find_checkpoint
from meshwright.data.corpus import store
from meshwright.job import identity
from meshwright.job.stored import reopen
from meshwright.models.transformers.provider import TransformersProvider
from tests.released import jobs
from tests.support import run_command
from tests.train import toys

RELEASE = Path(__file__).parent / "0.1.0"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


@pytest.fixture
def home(tmp_path):
    """A copy of the release's folder, in which only the absolute paths are changed."""
    home = Path(shutil.copytree(RELEASE, tmp_path / "home"))
    for path in home.glob("runs/*/config.toml"):
        path.write_text(path.read_text().replace(jobs.HOME, str(home)))
    for path in home.glob("runs/*/checkpoints/*/manifest.json"):
        body = json.loads(path.read_text().replace(jobs.HOME, str(home)))
        del body["crc32"]
        body["crc32"] = zlib.crc32(json.dumps(body, separators=(",", ":")).encode())
        path.write_text(json.dumps(body))
    return home


def test_the_checkpoints_are_whole_as_they_were_written():
    runs = list(RELEASE.glob("runs/*"))
    assert {run.name: find_checkpoint(run).state["step"] for run in runs} == dict.fromkeys(
        [*jobs.JOBS, "own-loop"], jobs.SAVED
    )


@pytest.mark.parametrize("name", jobs.JOBS)
def test_a_run_evaluates_exports_generates_and_resumes_as_in_its_release(home, name):
    run, expected = home / "runs" / name, EXPECTED[name]
    status, output = run_command("eval", run, "distributed.device=cpu")
    assert status == 0, output
    (line,) = (line for line in output.splitlines() if line.startswith("{"))
    assert json.loads(line) == pytest.approx(expected["evaluation"], rel=1e-5)
    assert run_command("export", run, home / "export")[0] == 0
    assert jobs.digests(home / "export") == expected["export"]
    assert jobs.sample(run) == expected["sample"]
    assert jobs.resume(run) == pytest.approx(expected["curve"], rel=1e-4)


def test_a_hand_written_loop_resumes(home):
    state, losses = jobs.own_loop(home / "runs/own-loop", jobs.CONTINUED)
    assert state == {"note": ("kept", 1.5), "step": jobs.SAVED}
    assert losses == pytest.approx(EXPECTED["own-loop"], rel=1e-4)


def test_the_trainer_evaluates_a_hand_written_loop_and_gives_its_weights(tmp_path):
    model, (inputs, labels) = jobs.small_model(), jobs.points()
    data = mw.Data(eval=[{"x": x, "y": y} for x, y in zip(inputs, labels, strict=True)])
    with mw.Trainer(toys.settings(tmp_path), model=model, task=toys.Classify(), data=data) as trainer:
        trainer.load(RELEASE / "runs/own-loop")
        loss, weights = trainer.evaluate()["eval/loss"], trainer.state_dict()
    untrained = F.cross_entropy(model(inputs), labels).item()
    model.load_state_dict(weights)
    assert untrained > loss == pytest.approx(F.cross_entropy(model(inputs), labels).item(), rel=1e-5)


def test_the_token_cache_is_found_and_read(home, monkeypatch):
    # An entry is named for its file's path and times, which no copy keeps.
    stamp = (f"{jobs.HOME}/text.jsonl", (home / "text.jsonl").stat().st_size, *EXPECTED["text's times"])
    monkeypatch.setattr(store, "stamp_files", lambda files: [stamp])
    (home / "text.jsonl").write_text('{"text": "Only the cache has the rows now."}\n')
    assert jobs.resume(home / "runs/dense") == pytest.approx(EXPECTED["dense"]["curve"], rel=1e-4)


def test_a_run_keeps_its_implementation_where_auto_would_choose_another(home):
    run = home / "runs/llama-in-transformers"
    with pytest.raises(mw.InputError, match='implementation: was "transformers", is "builtin"'):
        jobs.resume(run, model={"implementation": "builtin"})
    curve = jobs.resume(run, model={"implementation": "auto"})
    assert curve == pytest.approx(EXPECTED["llama-in-transformers"]["curve"], rel=1e-4)
    assert isinstance(reopen(run).provider, TransformersProvider)


def test_defaults_that_the_release_recorded_as_written_equal_their_values(home):
    run = home / "runs/dense"
    with pytest.raises(mw.InputError, match='param_dtype: was "auto", is "bfloat16"'):
        jobs.resume(run, distributed={"param_dtype": "bfloat16"})
    with pytest.raises(mw.InputError, match="warmup_steps: was 2, is 3"):
        jobs.resume(run, schedule={"warmup_steps": 3})
    curve = jobs.resume(run, distributed={"param_dtype": "float32"}, schedule={"warmup_steps": 2})
    assert curve == pytest.approx(EXPECTED["dense"]["curve"], rel=1e-4)


def test_a_later_key_has_its_default_in_a_run_that_lacks_it(home, monkeypatch):
    monkeypatch.setitem(identity.SETTINGS, "log", ("every",))
    monkeypatch.setitem(identity.LATER_KEYS, "log.every", 1)
    monkeypatch.setitem(identity.LATER_KEYS, "model.config.of_another_provider", 1)
    with pytest.raises(mw.InputError, match=r"settings:\n  log.every: was 1, is 2\nRestore"):
        jobs.resume(home / "runs/dense", log={"every": 2})
    assert jobs.resume(home / "runs/dense") == pytest.approx(EXPECTED["dense"]["curve"], rel=1e-4)
