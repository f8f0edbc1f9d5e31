"""`meshwright submit`, against stand-ins. `python -m tests.chaos.slurm` uses the real commands."""

import os
import re
import shlex
import subprocess

import pytest

from meshwright.config import load_config
from meshwright.config.slurm import slurm_seconds
from meshwright.launch.slurm import note_preemption
from tests.support import run_command

ODD = "my run; $(touch hacked) 'a' \"b\" #%j"


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Each command writes its arguments, a line each, to a file of its name."""
    answers = {
        "sbatch": "echo '42;cluster'",
        "squeue": 'echo "$STATE"',
        "srun": 'exit "$STATUS"',
        "scontrol": "",
    }
    (tmp_path / "bin").mkdir()
    for name, answer in answers.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\nprintf '%s\\n' \"$@\" > {name}.args\n{answer}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.toml").write_text(
        '[slurm]\nnodes = 2\ngpus_per_node = 4\ntime = "1:00:00"\nmax_requeues = 2\n'
    )
    return tmp_path


def test_a_dry_run_prints_the_script_and_writes_nothing(cluster):
    settings = [
        f"slurm.account={ODD}",
        "slurm.options=['--exclusive', '--comment=a b']",
        "slurm.cpus_per_node=8",
    ]
    status, script = run_command("submit", "job.toml", "--dry-run", *settings)
    directives = [shlex.split(line)[1:] for line in script.splitlines() if line.startswith("#SBATCH")]
    wanted = [f"--account={ODD}", "--nodes=2", "--gpus-per-node=4", "--signal=USR1@180", "--comment=a b"]
    assert status == 0 and all([option] in directives for option in [*wanted, "--exclusive"])
    assert "--cpus-per-task=8" in script.split("srun")[1] and "--nproc=4" in script
    assert sorted(path.name for path in cluster.iterdir()) == ["bin", "job.toml"]


@pytest.mark.parametrize(
    ("settings", "asked"),
    [
        ([], ["--cpus-per-task=32", "--mem=256G"]),
        (["slurm.gpus_per_node=0", "slurm.ranks_per_node=2"], ["--cpus-per-task=8", "--mem=16G"]),
        (["slurm.cpus_per_node=6", "slurm.options=['--mem=9G']"], ["--cpus-per-task=6", "--mem=9G"]),
        (
            ["slurm.options=['--cpus-per-gpu=2', '--mem-per-gpu=9G']"],
            ["--cpus-per-gpu=2", "--mem-per-gpu=9G"],
        ),
        (["slurm.options=['--exclusive']"], ["--mem=0"]),
    ],
)
def test_the_script_asks_for_cores_and_memory_unless_the_options_do(cluster, settings, asked):
    script = run_command("submit", "job.toml", "--dry-run", *settings)[1]
    assert re.findall(r"#SBATCH (--(?:cpus|mem)\S+)", script) == asked
    for_each_task = [option for option in asked if option.startswith("--cpus-per-task")]
    assert re.findall(r"--cpus\S+", script.split("srun")[1]) == for_each_task


@pytest.mark.parametrize(
    ("status", "saved", "state", "restart", "requeued"),
    [
        (75, True, "RUNNING", 1, True),
        (75, True, "RUNNING", 2, False),
        (75, True, "COMPLETING", 0, False),
        (75, False, "RUNNING", 0, False),
        (1, False, "RUNNING", 0, False),
        (0, False, "RUNNING", 0, False),
    ],
    ids=["preempted", "too often", "cancelled", "75 with nothing saved", "crashed", "finished"],
)
def test_only_a_saved_preemption_is_requeued(cluster, monkeypatch, status, saved, state, restart, requeued):
    settings = [f"run.dir={ODD}", "train.steps=7", "slurm.setup=['echo ready > setup']"]
    config = load_config("job.toml", settings)
    assert "Submitted job 42." in run_command("submit", "job.toml", *settings)[1]
    (cluster / "job.toml").unlink()
    for name, value in {
        "SLURM_JOB_ID": 42,
        "SLURM_RESTART_COUNT": restart,
        "STATE": state,
        "STATUS": status,
    }.items():
        monkeypatch.setenv(name, str(value))
    if saved:
        note_preemption(config)
    script = (cluster / "sbatch.args").read_text().splitlines()[-1]
    assert subprocess.run(["bash", script]).returncode == status
    assert (cluster / "scontrol.args").exists() == requeued
    assert (
        load_config((cluster / "srun.args").read_text().splitlines()[-2]).model_dump() == config.model_dump()
    )
    assert (cluster / "setup").exists() and not (cluster / "hacked").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('slurm.account="a\\nrm"', "one line of printable text"),
        ('run.dir="a\\nrm"', "control character"),
        ("slurm.options=['rm x']", "--name=value"),
        ("slurm.time=soon", "expected minutes"),
        ("slurm.time=2", "margin_sec=180 leaves nothing"),
        ("slurm.ranks_per_node=8", "more than slurm.gpus_per_node=4"),
        ("distributed.tp=3", "does not divide the world size 8"),
    ],
)
def test_a_job_that_cannot_work_is_not_submitted(cluster, setting, message):
    status, output = run_command("submit", "job.toml", setting)
    assert status == 2 and message in output
    assert not (cluster / "sbatch.args").exists()


def test_a_refusal_by_sbatch_is_passed_on(cluster):
    (cluster / "bin/sbatch").write_text("#!/bin/sh\necho invalid partition >&2\nexit 1\n")
    status, output = run_command("submit", "job.toml")
    assert status == 1 and "invalid partition" in output and "slurm.options" not in output
    (cluster / "bin/sbatch").write_text(
        "#!/bin/sh\necho Memory specification can not be satisfied >&2\nexit 1\n"
    )
    assert "add --mem=SIZE to slurm.options" in run_command("submit", "job.toml")[1]


def test_durations_are_read_as_slurm_reads_them():
    expected = {"90": 5400, "1:30": 90, "1:00:05": 3605, "1-2": 93600, "1-0:30": 88200, "2-00:00:01": 172801}
    assert {text: slurm_seconds(text) for text in expected} == expected
