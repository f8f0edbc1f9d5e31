import json
import subprocess
import sys

import pytest

from meshwright.observe.history import read_history
from tests.support import curve, run_command

SHORT = ["train.steps=4", "data.eval_fraction=0.0005", "train.global_batch_size=4"]


def command(*arguments, launcher=()):
    line = [sys.executable, *launcher, "-m", "meshwright", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def starter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("starter") / 'a "folder" {x}'
    assert run_command("init", folder)[0] == 0
    done = command("train", folder / "job.toml", "--nproc", 2, *SHORT)
    assert done.returncode == 0, done.stderr
    return folder, done.stdout


def test_the_starter_trains_on_two_ranks_and_says_what_it_runs(starter):
    folder, log = starter
    for expected in (
        "parameters",
        "2 × cpu on",
        "dp_shard 2",
        "512 tokens",
        "step 4/4",
        "tokens/s",
        "MFU",
        "eval/loss",
    ):
        assert expected in log
    assert {"config.toml", "metrics.jsonl", "checkpoints", "logs"} <= {
        p.name for p in (folder / "run").iterdir()
    }


def test_torchrun_gives_the_same_run(starter, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = command("train", starter[0] / "job.toml", *SHORT, f"run.dir={tmp_path}", launcher=torchrun)
    assert done.returncode == 0, done.stderr
    assert curve(read_history(tmp_path)) == pytest.approx(curve(read_history(starter[0] / "run")), rel=1e-4)


def test_eval_gives_the_loss_that_training_logged(starter):
    status, output = run_command("eval", starter[0] / "run")
    logged = list(read_history(starter[0] / "run"))[-1]["eval/loss"]
    assert (status, json.loads(output)) == (0, {"step": 4, "eval/loss": pytest.approx(logged, rel=1e-5)})


def test_generate_continues_the_prompt_by_its_seed(starter):
    def sample(seed):
        return run_command(
            "generate", starter[0] / "run", "--prompt", "def ", "--max-tokens", 20, "--seed", seed
        )

    assert sample(1) == sample(1) != sample(2)
    assert sample(1)[1].startswith("def ")


def test_init_overwrites_nothing(starter):
    status, output = run_command("init", starter[0])
    assert (status, "exists" in output) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.step=1"], "did you mean train.steps"),
        (["--nproc", 3, "distributed.tp=3"], "does not divide the model's 4 attention heads; use 1, 2 or 4"),
        (["distributed.tp=2"], "does not divide the world size 1"),
        (["data.train=nowhere.txt"], "nowhere.txt"),
    ],
)
def test_bad_input_exits_2_before_anything_is_written(starter, tmp_path, arguments, message):
    status, output = run_command("train", starter[0] / "job.toml", f"run.dir={tmp_path / 'run'}", *arguments)
    assert (status, message in output) == (2, True), output
    assert not (tmp_path / "run").exists()
