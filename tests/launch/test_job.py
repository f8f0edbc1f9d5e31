"""The launcher behind `meshwright train`."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from meshwright.checkpoint import writing
from meshwright.config import dump_config
from meshwright.errors import InputError
from meshwright.job.resolve import resolve
from meshwright.launch.job import run_job
from meshwright.observe.callbacks import Callback
from meshwright.train.trainer import Trainer
from tests.chaos import faults
from tests.chaos.nodes import free_port
from tests.chaos.runs import Launcher, assert_gone, assert_same_end, chaos_job, newest_step, wait_until
from tests.support import train


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        ({"nnodes": "3:2"}, {}, "MIN <= MAX"),
        ({"nnodes": "two"}, {}, "must be a number of nodes"),
        ({"rdzv_endpoint": "localhost:1"}, {}, "give --nnodes too"),
        ({"nnodes": "2", "rdzv_endpoint": "localhost:port"}, {}, "HOST:PORT"),
        ({"nproc": 2}, {"RANK": "0", "WORLD_SIZE": "2"}, "torchrun has started the ranks already"),
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, monkeypatch, options, env, message):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        run_job(print, chaos_job(tmp_path, 2), **options)


def test_with_nothing_to_launch_the_job_runs_in_this_process(tmp_path):
    assert run_job(lambda _: os.getpid(), chaos_job(tmp_path, 2)) == os.getpid()


def test_a_signal_to_every_process_as_slurm_sends_it_saves_and_exits_75(tmp_path):
    config = chaos_job(tmp_path / "run", 100_000).replace(checkpoint={"every": 0})
    (tmp_path / "job.toml").write_text(dump_config(config))
    resolve(config, 2)  # Or preparing the data would write to stderr.
    command = [sys.executable, "-m", "meshwright", "train", tmp_path / "job.toml", "--nproc", "2"]
    metrics, launcher = tmp_path / "run/metrics.jsonl", psutil.Popen(command, stderr=subprocess.PIPE)
    try:
        wait_until(lambda: launcher.poll() is not None or (metrics.exists() and metrics.stat().st_size))
        family = launcher.children(recursive=True)
        for number in (signal.SIGUSR1, signal.SIGTERM):
            for process in (*family, launcher):
                process.send_signal(number)
        errors = launcher.communicate(timeout=240)[1]
    finally:
        launcher.poll() is None and launcher.kill()
    assert (launcher.returncode, errors) == (75, b"")
    assert newest_step(config) == len(metrics.read_text().splitlines())
    assert_gone([process.pid for process in family])


def fit_on_a_slow_disk(fault, notes, launcher, config):
    def save_file(*args, save_file=writing.save_file):
        (notes / "writing").touch()
        wait_until((notes / "go").exists)
        save_file(*args)

    writing.save_file = save_file
    return faults.fit(fault, notes, launcher, config)


@pytest.mark.parametrize("presses", [1, 2])
def test_the_launcher_waits_for_a_slow_disk_until_a_second_ctrl_c(tmp_path, presses):
    config = chaos_job(tmp_path, 100_000)
    launcher = Launcher(config, function=fit_on_a_slow_disk, nproc=2)
    wait_until((launcher.notes / "writing").exists)
    os.kill(launcher.process.pid, signal.SIGINT)
    wait_until(lambda: "second Ctrl-C" in (launcher.notes / "output").read_text())
    (launcher.notes / "go").touch() if presses == 1 else os.kill(launcher.process.pid, signal.SIGINT)
    outcome = launcher.finish()
    assert (outcome.status, newest_step(config) > 0) == ((75, True) if presses == 1 else (130, False))


def idle(_, notes, launcher, config):
    (notes / f"{os.getpid()}.pid").touch()
    time.sleep(600)


def test_a_signal_before_training_begins_exits_75(tmp_path):
    launcher = Launcher(chaos_job(tmp_path, 2), function=idle, nproc=2)
    wait_until(lambda: len(list(launcher.notes.glob("*.pid"))) == 2)
    launcher.process.terminate()
    assert launcher.finish().status == 75


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a stopped process this way")
def test_even_a_stopped_rank_dies_with_its_launcher(tmp_path):
    launcher = Launcher(chaos_job(tmp_path, 2), function=idle, nproc=2)
    os.kill(int(wait_until(lambda: list(launcher.notes.glob("*.pid")))[0].stem), signal.SIGSTOP)
    launcher.process.kill()
    assert launcher.finish().status == -signal.SIGKILL


def refuse(_, notes, launcher, config):
    raise InputError("a bad file")


def crash(_, notes, launcher, config):
    raise KeyError("a bug")


@pytest.mark.parametrize(("function", "status", "restarts"), [(refuse, 2, 0), (crash, 1, 2)])
def test_restarts_are_bounded_and_not_spent_on_bad_input(tmp_path, function, status, restarts):
    outcome = Launcher(chaos_job(tmp_path, 2), function=function, nproc=2, max_restarts=2).finish()
    assert (outcome.status, outcome.output.count("Restarting")) == (status, restarts)


class Linger(Callback):
    def on_step(self, trainer, metrics):
        while trainer.step == 5 and trainer.runtime.world_size == 4:
            trainer.runtime.barrier()
            time.sleep(0.1)


def fit_until_in_company(_, notes, launcher, config):
    """A node that starts long before the other waits to be joined. Together they stay at step 5."""
    if os.environ["WORLD_SIZE"] == "2" and not newest_step(config):
        time.sleep(600)
    if os.environ["RANK"] == "0":
        (notes / "first").touch()
    return faults.fit(None, notes, launcher, config, [Linger()])


@pytest.mark.parametrize("meeting", ["endpoint", "folder"])
def test_when_one_of_two_nodes_is_killed_the_other_finishes_the_same_run(tmp_path, monkeypatch, meeting):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    config, port = chaos_job(tmp_path / "run", 10), free_port()
    options = {
        "nproc": 2,
        "nnodes": "1:2",
        "rdzv_endpoint": f"127.0.0.1:{port}" if meeting == "endpoint" else None,
    }
    nodes = [Launcher(config, function=fit_until_in_company, **options) for _ in range(2)]
    try:
        wait_until(lambda: newest_step(config) == 4 or not all(node.process.is_alive() for node in nodes))

        def matters_most(node):  # The node that serves the endpoint, or else the one with rank 0.
            ports = [link.laddr.port for link in psutil.Process(node.process.pid).net_connections()]
            return port in ports, (node.notes / "first").exists()

        survivor, victim = sorted(nodes, key=matters_most)
        victim.process.kill()
        assert victim.finish().status == -signal.SIGKILL
        outcome = survivor.finish()
    finally:
        for node in nodes:
            node.process.kill()
    assert outcome.status == 0, outcome.output
    log = (tmp_path / "run/logs/rank-0.log").read_text()
    assert log.index("4 × cpu") < log.index("2 × cpu") < log.index("Resuming from"), log
    train(chaos_job(tmp_path / "one process", 10))
    assert_same_end(tmp_path / "run", tmp_path / "one process", tolerance=1e-4)


@pytest.mark.parametrize("tasks_per_node", ["2", "1(x2)"])
def test_srun_needs_no_wrapper(tmp_path, monkeypatch, tasks_per_node):
    config, tasks = chaos_job(tmp_path, 3), []
    env = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_TASKS_PER_NODE": tasks_per_node,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    env |= {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": str(free_port())}
    for rank in range(2):
        for name, value in {**env, "SLURM_PROCID": str(rank)}.items():
            monkeypatch.setenv(name, value)
        tasks.append(Launcher(config, nproc=None if tasks_per_node == "2" else 2))
    outcomes = [task.finish() for task in tasks]
    assert [outcome.status for outcome in outcomes] == [0, 0], outcomes
    assert f"{2 if tasks_per_node == '2' else 4} × cpu" in (tmp_path / "logs/rank-0.log").read_text()
    assert newest_step(config) == 3


def fit_and_be_signalled_again(config):
    class Preempt(Callback):
        def on_step(self, trainer, metrics):
            signal.raise_signal(signal.SIGTERM)

    with Trainer(config, callbacks=[Preempt()]) as trainer:
        assert trainer.fit().status == "preempted"
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGUSR1)
    return 75


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_signal_after_the_save_does_not_lose_the_requeue(tmp_path, monkeypatch, nproc):
    (tmp_path / "run/slurm").mkdir(parents=True)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    before = signal.getsignal(signal.SIGTERM)
    assert run_job(fit_and_be_signalled_again, chaos_job(tmp_path / "run", 100), nproc=nproc) == 75
    assert len(list((tmp_path / "run/slurm").iterdir())) == 1
    assert signal.getsignal(signal.SIGTERM) == before
