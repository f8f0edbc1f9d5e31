"""Trials of a job on several launchers, each of which stands for a node.

Each trial disturbs a run, and returns the tolerance within which it must end as the undisturbed one does.
"""

import contextlib
import os
import shutil
import signal
import socket
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from meshwright.checkpoint import folders
from meshwright.guards import pace
from meshwright.observe.callbacks import Callback
from meshwright.observe.events import read_events
from meshwright.train import lock
from tests.chaos import faults
from tests.chaos.runs import Launcher, assert_same_end, chaos_job, newest_step, wait_until
from tests.support import uneven_rows, write_rows

STEPS, GATE = 12, 5
EXACT, ROUNDING = 0.0, 1e-4


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass
class Gate(Callback):
    """Holds the ranks after a step between two checkpoints, for as long as a file exists."""

    closed: Path
    plant: object = None
    """A function that each rank of this node calls first. It may return a callback."""

    def on_step(self, trainer, metrics):
        if trainer.step == GATE and self.closed.exists():
            self.closed.with_name(f"at-gate-{trainer.runtime.rank}").write_text(str(os.getpid()))
            wait_until(lambda: not self.closed.exists())


def fit_through(gate, notes, launcher, config):
    lock.VIEW_PATIENCE_SEC = 2
    return faults.fit(None, notes, launcher, config, [gate, *filter(None, [gate.plant and gate.plant()])])


def printed(node):
    return (node.notes / "output").read_text() if (node.notes / "output").exists() else ""


def family(node):
    ranks = [int(path.stem) for path in node.notes.glob("*.pid")]
    return [node.process.pid, *filter(psutil.pid_exists, ranks)]


def send(node, number):
    for pid in family(node):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


class Cluster:
    def __init__(self, folder, count):
        self.folder, self.count, self.nodes = folder, count, []
        self.config = chaos_job(folder / "run", STEPS).replace(data={"cache_dir": str(folder / "cache")})
        self.port, self.closed = free_port(), folder / "closed"
        self.reference = None
        """The undisturbed run, if a trial changes the job."""
        folder.mkdir(parents=True, exist_ok=True)

    def start(self, least=None, plant=None, endpoint=True, **changes):
        node = Launcher(
            self.config.replace(**changes),
            Gate(self.closed, plant),
            fit_through,
            nproc=1,
            nnodes=f"{least or self.count}:{self.count}",
            rdzv_endpoint=f"127.0.0.1:{self.port}" if endpoint else None,
        )
        self.nodes.append(node)
        return node

    def hold(self, count=None, **options):
        """Start nodes, and wait until they stand at the gate and the checkpoint before it is written."""
        self.closed.touch()
        nodes = [self.start(**options) for _ in range(count or self.count)]

        def is_there():
            assert all(node.process.is_alive() for node in nodes), list(map(printed, nodes))
            return len(list(self.folder.glob("at-gate-*"))) == len(nodes) and newest_step(self.config) == 4

        wait_until(is_there)
        return nodes

    def release(self):
        self.closed.unlink()

    def end(self, nodes, status=0, *words):
        outcomes = [node.finish(120) for node in nodes]
        for outcome in outcomes:
            assert outcome.status == status and all(word in outcome.output for word in words), outcomes
        return "".join(outcome.output for outcome in outcomes)

    def run(self, **options):
        return self.end([self.start(**options) for _ in range(self.count)])

    def with_one_odd(self, **options):
        return [*(self.start() for _ in range(self.count - 1)), self.start(**options)]

    def resumed_at(self):
        events = read_events(Path(self.config.run.dir))
        return [event.step for event in events if event.kind == "start" and event.step]

    def close(self):
        for node in self.nodes:
            if node.notes.exists():
                send(node, signal.SIGKILL)


def other_settings(cluster):
    odd = {"train": {"micro_batch_size": 1, "stop_at": 7}, "distributed": {"tp": cluster.count}}
    if cluster.count == 3:  # The model's heads do not divide by 3.
        odd["distributed"] = {"dp_replicate": 3}
    words = "train.micro_batch_size: ", "train.stop_at: ", "distributed.", socket.gethostname()
    cluster.end(cluster.with_one_odd(**odd), 2, *words)
    cluster.run()
    return EXACT


def other_held_out_data(cluster):
    other = write_rows(cluster.folder / "other.jsonl", uneven_rows(23, seed=2))
    cluster.end(cluster.with_one_odd(data={"eval": other}), 2, "data.eval: ")
    cluster.run()
    return EXACT


def a_folder_that_is_not_shared(cluster):
    cluster.end(cluster.with_one_odd(run={"dir": str(cluster.folder / "apart")}), 2, "must share run.dir")
    assert not list(cluster.folder.glob("*/checkpoints/*"))
    cluster.run()
    return EXACT


def hide_the_newest():
    names = folders.Disk.names
    folders.Disk.names = lambda *args: sorted(names(*args))[:-1]


def fail_to_read():
    def refuse(*_):
        raise FileNotFoundError

    folders.Disk.size = refuse


def a_stale_view(cluster):
    cluster.run(train={"stop_at": 4})
    for plant in (hide_the_newest, fail_to_read):
        cluster.end(cluster.with_one_odd(plant=plant), 2, "stale")
        assert [step for step, _ in folders.list_checkpoints(cluster.folder / "run")] == [2, 4]
    cluster.run()
    assert cluster.resumed_at() == [4]
    return EXACT


def a_node_that_joins(cluster):
    nodes = cluster.hold(cluster.count - 1, least=cluster.count - 1)
    nodes.append(cluster.start(least=cluster.count - 1))
    wait_until(lambda: "joins" in printed(nodes[0]))
    time.sleep(0.5)
    cluster.release()
    cluster.end(nodes)
    assert cluster.resumed_at() == [GATE + 1]
    return ROUNDING


def bad_newcomers_and_a_spare(cluster):
    nodes = cluster.hold()
    cluster.end([cluster.start(data={"train": "absent.jsonl"})], 2, "absent.jsonl")
    cluster.end([cluster.start(optimizer={"lr": 0.5})], 2, "optimizer.lr: 0.5 against 0.001")
    spare = cluster.start()
    wait_until(lambda: "waits as a spare" in printed(spare))
    cluster.release()
    cluster.end([*nodes, spare])
    assert cluster.resumed_at() == []
    return EXACT


def sigterm_to_one_node(cluster):
    leaving, *others = cluster.hold(least=cluster.count - 1)
    leaving.process.terminate()
    time.sleep(0.5)
    cluster.release()
    cluster.end([leaving], 75)
    cluster.end(others)
    assert cluster.resumed_at() == [GATE + 1]
    return ROUNDING


def rank_0_freezes_and_thaws(cluster):
    nodes = cluster.hold(least=cluster.count - 1, endpoint=False)
    rank_0 = int((cluster.folder / "at-gate-0").read_text())
    frozen, *others = sorted(nodes, key=lambda node: rank_0 not in family(node))
    send(frozen, signal.SIGSTOP)
    cluster.release()
    cluster.end(others)

    def contents():
        files = [path for path in (cluster.folder / "run").rglob("*") if path.is_file()]
        return {path: path.read_bytes() for path in files if not {".nodes", "logs"} & set(path.parts)}

    before = contents()
    send(frozen, signal.SIGCONT)
    cluster.end([frozen])
    assert contents() == before and cluster.resumed_at() == [4]
    return ROUNDING


def the_endpoint_freezes(cluster):
    nodes = cluster.hold(least=cluster.count - 1)

    def serves(node):
        links = psutil.Process(node.process.pid).net_connections()
        return any(link.laddr.port == cluster.port and link.status == "LISTEN" for link in links)

    *others, frozen = sorted(nodes, key=serves)
    send(frozen, signal.SIGSTOP)
    cluster.release()
    cluster.end(others)
    send(frozen, signal.SIGKILL)
    return ROUNDING


def sigterm_at_a_silent_endpoint(cluster):
    with socket.create_server(("127.0.0.1", cluster.port)):
        nodes = [cluster.start() for _ in range(cluster.count - 1)]
        wait_until(lambda: all("Waiting at" in printed(node) for node in nodes))
        for node in nodes:
            node.process.terminate()
        cluster.end(nodes, 75)
    cluster.run()
    return EXACT


class Slow(Callback):
    def __init__(self):
        pace.WINDOW_SEC = 0.7

    def on_step(self, trainer, metrics):
        time.sleep(0.5 * (trainer.runtime.rank == 1))


def a_slow_rank(cluster):
    output = cluster.run(plant=Slow)
    assert f"Rank 1 on {socket.gethostname()} is steadily slower" in output, output
    assert output.count("steadily slower") == 1
    return EXACT


def _tokens_change(cluster, change):
    tokens, reference = cluster.folder / "tokens.bin", cluster.folder / "undisturbed"
    tokens.write_bytes(original := np.random.default_rng(0).integers(256, size=4000).astype("<u2").tobytes())
    cluster.config = cluster.config.replace(data={"train": str(tokens)})
    cluster.run(run={"dir": str(reference)})
    cluster.reference, nodes = reference, cluster.hold(checkpoint={"every": 4})
    tokens.write_bytes(change(original))
    cluster.release()
    cluster.end(nodes, 1, str(tokens))
    assert newest_step(cluster.config) > GATE
    tokens.write_bytes(original)
    cluster.run()
    return EXACT


def a_token_file_is_overwritten(cluster):
    return _tokens_change(cluster, lambda content: bytes(len(content)))


def a_token_file_is_truncated(cluster):
    return _tokens_change(cluster, lambda content: content[:10])


def the_cache_is_deleted(cluster):
    nodes = cluster.hold(checkpoint={"every": 4})
    shutil.rmtree(cluster.folder / "cache")
    cluster.release()
    outcomes = [node.finish() for node in nodes]
    written = len(Path(cluster.config.run.dir, "metrics.jsonl").read_text().splitlines())
    assert newest_step(cluster.config) == written > GATE, outcomes
    cluster.run()
    return EXACT


def the_folder_is_renamed(cluster):
    nodes = cluster.hold()
    renamed = Path(cluster.config.run.dir).rename(cluster.folder / "renamed")
    cluster.release()
    cluster.end(nodes, 2, f"continue with run.dir={renamed}")
    assert not (cluster.folder / "run").exists()
    cluster.config = cluster.config.replace(run={"dir": str(renamed)})
    cluster.run()
    assert cluster.resumed_at() == [GATE + 1]
    return EXACT


TRIALS = [
    other_settings,
    other_held_out_data,
    a_folder_that_is_not_shared,
    a_stale_view,
    a_node_that_joins,
    bad_newcomers_and_a_spare,
    sigterm_to_one_node,
    rank_0_freezes_and_thaws,
    the_endpoint_freezes,
    sigterm_at_a_silent_endpoint,
    a_slow_rank,
    a_token_file_is_overwritten,
    a_token_file_is_truncated,
    the_cache_is_deleted,
    the_folder_is_renamed,
]


def undisturbed(folder, count):
    with contextlib.closing(Cluster(folder, count)) as cluster:
        cluster.run()
    return cluster.config.run.dir


def try_out(trial, folder, count, reference):
    with contextlib.closing(Cluster(folder, count)) as cluster:
        tolerance = trial(cluster)
    assert_same_end(cluster.config.run.dir, cluster.reference or reference, tolerance)
