import math
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from meshwright import load_config
from tests.support import assert_same_run, train

EXAMPLES = Path(__file__).parents[2] / "examples"


def job(name, *overrides):
    return load_config(
        EXAMPLES / f"{name}.toml", ["distributed.device=cpu", "distributed.timeout_sec=120", *overrides]
    )


def python(folder, *arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "nproc", "overrides"),
    [
        ("image_classifier", 2, []),
        ("sequence_classifier", 4, []),
        ("split_model", 4, []),
        ("dpo", 4, ["distributed.pp=2"]),
    ],
)
def test_an_example_is_the_same_run_as_in_one_process(name, nproc, overrides):
    assert_same_run(job(name, *overrides), nproc)


@pytest.mark.parametrize(
    ("name", "key", "low", "high"),
    [
        ("image_classifier", "eval/accuracy", 0.8, 1),
        ("sequence_classifier", "eval/accuracy", 0.7, 1),
        ("split_model", "eval/error/mean", 0, 0.3),
        ("dpo", "eval/wins", 0.9, 1),
    ],
)
def test_an_example_learns(tmp_path, name, key, low, high):
    lines = train(job(name, f"run.dir={tmp_path}", "distributed.pp=1", "distributed.tp=1"))
    assert low <= lines[-1][key] <= high


def test_dpo_starts_at_its_reference_and_keeps_it_through_a_resume(tmp_path):
    whole = train(job("dpo", f"run.dir={tmp_path / 'whole'}", "train.steps=4"))
    parts = job("dpo", f"run.dir={tmp_path / 'parts'}", "train.steps=4")
    train(parts.replace(train={"stop_at": 2}))
    resumed = train(parts.replace(distributed={"tp": 2}), 2)
    assert whole[0]["loss"] == pytest.approx(math.log(2))
    assert whole[-1]["margin"] > 0.01
    assert [line["margin"] for line in resumed] == pytest.approx([line["margin"] for line in whole], abs=1e-5)


def test_the_image_classifier_runs_as_a_script(tmp_path):
    assert re.search(r"of class \[\d(, \d){7}\]", python(tmp_path, EXAMPLES / "image_classifier.py"))


def test_the_own_loop_gives_the_same_losses_alone_and_resumed_under_torchrun(tmp_path, capsys):
    script = EXAMPLES / "own_loop.py"
    main = runpy.run_path(str(script))["main"]
    main(tmp_path / "alone", 20)
    main(tmp_path / "mixed", 5)
    torchrun = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    output = python(tmp_path, *torchrun.split(), "--local-addr=127.0.0.1", script, tmp_path / "mixed", 20)
    alone, mixed = (
        [float(n) for n in re.findall(r"\d+\.\d+", text)] for text in (capsys.readouterr().out, output)
    )
    assert len(mixed) == 4
    assert mixed == pytest.approx(alone[:4], rel=1e-3)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_is_short_and_uses_only_the_public_api(path):
    text = path.read_text()
    assert len(text.splitlines()) <= 100
    assert "from meshwright" not in text
