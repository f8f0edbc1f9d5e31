"""Running a tiny job under a launcher of its own, and judging how it ended."""

import functools
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path

import psutil
import torch

from meshwright.checkpoint.folders import list_checkpoints
from meshwright.checkpoint.store import find_checkpoint
from meshwright.errors import InputError, RunError
from meshwright.launch import nodes
from meshwright.launch.job import run_job
from meshwright.launch.local import launch
from meshwright.observe.history import read_history
from tests.chaos import faults
from tests.support import DENSE, tiny_job

HANG_SEC = 6


def chaos_job(folder, steps, **layout):
    return tiny_job(
        folder,
        DENSE | {"num_hidden_layers": 2},
        train={"steps": steps, "global_batch_size": 5, "micro_batch_size": 3, "eval_every": 0},
        checkpoint={"every": 2, "keep": 2},
        distributed=layout,
    )


@dataclass(frozen=True)
class Outcome:
    status: int
    output: str
    landed: bool


class Launcher:
    """`meshwright train` as a process. To save seconds of imports, it uses this process's forkserver."""

    def __init__(self, config, fault=None, function=faults.fit, **options):
        if forkserver._forkserver._forkserver_address is None:
            launch(os.getpid, 1)
        self._scratch = tempfile.TemporaryDirectory()
        self.notes = Path(self._scratch.name)
        server = forkserver._forkserver._forkserver_address
        arguments = (
            server,
            functools.partial(function, fault, self.notes),
            self.notes,
            config,
            options,
            dict(os.environ),
        )
        self.process = multiprocessing.get_context("forkserver").Process(target=_main, args=arguments)
        self.process.start()

    def finish(self, timeout=240):
        """Wait for the launcher, and see that none of its ranks is left."""
        self.process.join(timeout)
        status = self.process.exitcode
        self.process.kill()
        output = (self.notes / "output").read_text()
        assert_gone([int(path.stem) for path in self.notes.glob("*.pid")])
        assert status is not None, f"The launcher did not end:\n{output}"
        with self._scratch:
            return Outcome(status, output, (self.notes / "landed").exists())


def _main(server, function, notes, config, options, env):
    os.environ.clear()
    os.environ.update(env)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    forkserver._forkserver._forkserver_address = server
    forkserver.ensure_running = forkserver._forkserver.ensure_running = lambda: None
    tempfile.tempdir = str(notes)
    nodes.LAST_CALL_SEC, nodes.LOST_SEC, nodes.FROZEN_SEC = 2, 4, 6
    socket.getfqdn = lambda *_: "127.0.0.1"  # What a node without an endpoint tells the others.
    output = os.open(notes / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    try:
        sys.exit(run_job(functools.partial(function, os.getpid()), config, **options))
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (answer := condition()):
        assert time.monotonic() < deadline, "Waited in vain."
        time.sleep(0.02)
    return answer


def assert_gone(pids):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(is_alive, pids)), 30)


def newest_step(config):
    return max((step for step, _ in list_checkpoints(Path(config.run.dir))), default=0)


def land(fault, config, nproc, restart=False):
    """Take the run a few steps further, through one fault. Returns what the launcher printed."""
    if fault.kind in faults.DAMAGE:
        return _land_damage(fault, config, nproc)
    if fault.kind.startswith("SIGSTOP"):
        config = config.replace(distributed={"timeout_sec": HANG_SEC})
    restart = restart and fault.status == 1
    if restart:  # Room for the fault and for the saves that it waits for.
        config = config.replace(train={"stop_at": newest_step(config) + fault.after + 7})
    for _ in range(3):  # On a crowded machine, a short timeout can end the job before the fault does.
        outcome = Launcher(config, fault, nproc=nproc, max_restarts=int(restart)).finish()
        if outcome.landed or "No progress" not in outcome.output:
            break
    assert outcome.landed, f"{fault} did not land:\n{outcome.output}"
    expected = 0 if restart else fault.status
    assert outcome.status == expected, f"{fault} gave {outcome.status}, not {expected}:\n{outcome.output}"
    if expected == 75:
        assert newest_step(config) == list(read_history(Path(config.run.dir)))[-1]["step"], outcome.output
    return outcome.output


def _land_damage(fault, config, nproc):
    run_dir = Path(config.run.dir)
    if len(list_checkpoints(run_dir)) < 2:
        finish(config.replace(train={"stop_at": newest_step(config) + 4}), nproc)
    step, folder = list_checkpoints(run_dir)[-1]
    faults.damage(folder, fault)
    before = list_checkpoints(run_dir, set_aside=True)
    output = finish(config.replace(train={"stop_at": step + 1}), nproc)
    assert f"Passing over {folder.name}" in output, output
    assert len(list_checkpoints(run_dir, set_aside=True)) == len(before) + 1
    return output


def finish(config, nproc):
    outcome = Launcher(config, nproc=nproc).finish()
    assert outcome.status == 0, outcome.output
    return outcome.output


def assert_same_end(run_dir, reference_dir, tolerance=0.0):
    """Each step once with the reference's loss; with no tolerance, every saved bit the same too."""
    lines, expected = (list(read_history(Path(folder))) for folder in (run_dir, reference_dir))
    written = Path(run_dir, "metrics.jsonl").read_text().splitlines()
    assert [line["step"] for line in lines] == list(range(1, len(written) + 1))
    for line, other in zip(lines, expected, strict=True):
        assert abs(line["loss"] - other["loss"]) <= tolerance * other["loss"], (line, other)
    ours, theirs = find_checkpoint(run_dir), find_checkpoint(reference_dir)
    assert ours.state["step"] == theirs.state["step"] and ours.tensors.keys() == theirs.tensors.keys()
    for key in ours.tensors if not tolerance else ():
        assert torch.equal(ours.read(key), theirs.read(key)), key
    assert not list(Path(run_dir).glob("checkpoints/.*")) + list(Path(run_dir).glob("logs/.*"))
