"""Three nodes in network namespaces, with a disk each and checkpoints on S3. It needs root.

`python -m tests.stores.hosts WEED` cuts one node off, lets it back, and kills another.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from meshwright.checkpoint.folders import list_checkpoints
from meshwright.checkpoint.home import local_run
from meshwright.config import dump_config
from meshwright.observe.callbacks import Callback
from meshwright.observe.events import read_events
from meshwright.observe.history import read_history
from meshwright.runtime.urls import Url
from tests.chaos.runs import chaos_job, wait_until
from tests.stores.server import BUCKET, Server
from tests.support import curve, train

NAME, NET, STEPS = (
    f"mw{os.getpid()}",
    "198.18.77",
    400,
)  # The range is reserved for tests, and has no route out.


class Unhurried(Callback):
    """Keeps the job from ending before the faults are over."""

    def on_step(self, trainer, metrics):
        time.sleep(float(Path(os.environ["PAUSE_FILE"]).read_text() or 0))


def ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True)


@contextlib.contextmanager
def network(count):
    with contextlib.ExitStack() as undo:
        ip("link", "add", NAME, "type", "bridge")
        undo.callback(ip, "link", "delete", NAME)
        ip("address", "add", f"{NET}.254/24", "dev", NAME)
        ip("link", "set", NAME, "up")
        for node in range(count):
            ip("netns", "add", space := f"{NAME}n{node}")
            undo.callback(ip, "netns", "delete", space)
            ip("link", "add", space, "type", "veth", "peer", "name", "eth0", "netns", space)
            ip("link", "set", space, "master", NAME, "up")
            ip("-n", space, "address", "add", f"{NET}.{node + 1}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", space, "link", "set", link, "up")
        yield


def start(node, root):
    """The node sees a disk of its own at `root/disk`."""
    script = 'mount -t tmpfs none "$1" && shift && exec "$@"'
    command = [
        *("ip", "netns", "exec", f"{NAME}n{node}", "sh", "-c", script, "sh", root / "disk"),
        *(sys.executable, "-m", "meshwright", "train", root / "job.toml", "--nnodes", "2:3"),
    ]
    env = {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1", "PAUSE_FILE": str(root / "pause")}
    with (root / f"node-{node}.log").open("w") as log:
        return psutil.Popen(command, stdout=log, stderr=log, env=os.environ | env)


def kill(launcher):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [launcher, *launcher.children(recursive=True)]:
            process.send_signal(signal.SIGKILL)


def disturb(root, store, nodes):
    began = time.monotonic()

    def saves_on(ranks, what):
        newest = max((step for step, _ in list_checkpoints(store)), default=0)

        def has_saved():
            time.sleep(1)
            events = read_events(local_run(store))
            assert nodes[2].poll() is None, (root / "node-2.log").read_text()
            return events and events[-1].step > newest and f"shard {ranks}" in events[-1].layout

        wait_until(has_saved)
        print(f"{time.monotonic() - began:4.0f} s  {ranks} nodes save {what}", flush=True)

    saves_on(3, "together")
    ip("link", "set", f"{NAME}n0", "down")
    saves_on(2, "while the third is cut off")
    ip("link", "set", f"{NAME}n0", "up")
    saves_on(3, "once it is back")
    kill(nodes[1])
    saves_on(2, "after another is killed")
    (root / "pause").write_text("0")
    assert [nodes[node].wait(240) for node in (0, 2)] == [0, 0]


def main():
    root, store = Path(tempfile.mkdtemp(prefix="hosts-")), Url(f"s3://{BUCKET}/run")
    print(f"If a check fails, the logs stay in {root}.")
    for name in ("disk", "server"):
        (root / name).mkdir()
    (root / "pause").write_text("1")
    config = chaos_job(root / "disk/run", STEPS, timeout_sec=40).replace(
        data={"cache_dir": str(root / "disk/cache")},
        checkpoint={"dir": str(store)},
        code={"path": str(Path(__file__).parents[2]), "callbacks": ["tests.stores.hosts:Unhurried"]},
    )
    (root / "job.toml").write_text(dump_config(config))
    with network(3), contextlib.ExitStack() as undo:
        server = Server(sys.argv[1], root / "server", f"{NET}.254")
        os.environ.update(server.env, MESHWRIGHT_CACHE=str(root / "cache"))
        undo.callback(server.stop)
        server.start()
        nodes = [start(node, root) for node in range(3)]
        for node in nodes:
            undo.callback(kill, node)
        disturb(root, store, nodes)
        lines = list(read_history(local_run(store)))
    expected = train(chaos_job(root / "undisturbed", STEPS).replace(checkpoint={"every": 0}))
    assert not list((root / "disk").iterdir())
    assert curve(lines, "step", "loss") == pytest.approx(curve(expected, "step", "loss"), rel=1e-4)
    print(f"All {STEPS} steps are in the store's history once, with the undisturbed run's losses.")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
