"""Faults, and how each is planted in a rank or in a checkpoint's files."""

import os
import resource
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from meshwright.checkpoint import folders, snapshot, writing
from meshwright.observe.callbacks import Callback
from meshwright.train.trainer import Trainer

SIGNALS = {
    f"{name} to {target}": (signal.Signals[name], target)
    for name in ("SIGKILL", "SIGTERM", "SIGUSR1", "SIGINT")
    for target in ("a rank", "the launcher")
} | {"SIGSTOP to a rank": (signal.SIGSTOP, "a rank")}
# For each phase of a save: a function that it calls, and which of the calls is meant.
SAVE_PHASES = {
    "SIGKILL in the snapshot": (snapshot.Snapshot, "take", lambda *_: True),
    "SIGKILL before writing": (writing, "save_file", lambda *_: True),
    "SIGKILL before the flush": (folders, "flush", lambda path: path.suffix == ".safetensors"),
    "SIGKILL before the manifest": (writing, "encode_manifest", lambda *_: True),
    "SIGKILL before the rename": (folders, "flush", lambda path: path.suffix == ".partial"),
    "SIGKILL after the rename": (folders, "flush", lambda path: path.name == "checkpoints"),
    "SIGKILL in pruning": (folders.shutil, "rmtree", lambda path, **_: Path(path).suffix == ".partial"),
}
DAMAGE = [f"{how} {what}" for how in ("flipped", "truncated", "missing") for what in ("shard", "manifest")]
KINDS = [*SIGNALS, *SAVE_PHASES, "exception", "full disk", *DAMAGE]


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int = 1
    after: int = 3
    """Steps that the ranks take first."""
    chance: float = 0.5
    """From 0 to 1: how far into a step a signal comes, or how far into a file the damage."""

    @property
    def victim(self):
        """Only rank 0 commits and prunes."""
        return 0 if self.kind in list(SAVE_PHASES)[3:] else self.rank

    @property
    def status(self):
        """What the launcher should exit with."""
        number, target = SIGNALS.get(self.kind, (None, None))
        if number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            return 75
        return -signal.SIGKILL if target == "the launcher" else 1


def damage(folder, fault):
    how, what = fault.kind.split()
    shards = sorted(folder.glob("rank-*"))
    path = folder / "manifest.json" if what == "manifest" else shards[fault.rank % len(shards)]
    content = bytearray(path.read_bytes())
    place = int(fault.chance * (len(content) - 1))
    content[place] ^= 1
    path.unlink() if how == "missing" else path.write_bytes(
        content[:place] if how == "truncated" else content
    )


class Saboteur(Callback):
    """Strikes once: `landed` is made just before, and a restarted rank that finds it does nothing."""

    def __init__(self, fault, landed, launcher):
        self.fault, self.landed, self.launcher = fault, landed, launcher
        self.steps, self.timer, self.heard = 0, None, False

    def on_step(self, trainer, metrics):
        fault, self.steps = self.fault, self.steps + 1
        if self.timer is not None and self.steps > fault.after + 1:
            while not self.heard:  # However slow the signal, the run does not get away from it.
                time.sleep(0.01)
        if self.steps != fault.after or trainer.runtime.rank != fault.victim or self.landed.exists():
            return
        if fault.kind in SIGNALS:
            number, target = SIGNALS[fault.kind]
            pid = os.getpid() if target == "a rank" else self.launcher
            self.listen()
            self.timer = threading.Timer(fault.chance * metrics["time/step"], self.strike, (pid, number))
            self.timer.start()
        elif fault.kind in SAVE_PHASES:
            self.ambush(*SAVE_PHASES[fault.kind])
        elif fault.kind == "full disk":  # The kernel refuses to let this rank's next large file grow.
            self.landed.touch()
            resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
        else:
            self.landed.touch()
            raise ZeroDivisionError("planted")

    def listen(self):
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            guards = signal.getsignal(number)

            def heard(*args, guards=guards):
                self.heard = True
                guards(*args)

            signal.signal(number, heard)

    def strike(self, pid, number):
        self.landed.touch()
        os.kill(pid, number)

    def ambush(self, owner, name, is_meant):
        original = getattr(owner, name)

        def deadly(*args, **kwargs):
            if is_meant(*args, **kwargs):
                self.strike(os.getpid(), signal.SIGKILL)
            return original(*args, **kwargs)

        setattr(owner, name, deadly)


def fit(fault, notes, launcher, config, callbacks=()):
    """A rank's whole life. It leaves its process id in the folder `notes`."""
    (notes / f"{os.getpid()}.pid").touch()
    callbacks = [Saboteur(fault, notes / "landed", launcher)] if fault else callbacks
    with Trainer(config, callbacks=callbacks) as trainer:
        return 75 if trainer.fit().status == "preempted" else 0
