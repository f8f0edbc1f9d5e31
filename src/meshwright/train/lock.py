"""Taking a run, so that only one job writes in it.

A lock on the folder shows that a job is alive. A lease says whose the run is: a job that is taken for lost is
replaced by writing a new one, and must find that out before it writes again.
"""

import errno
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from meshwright.checkpoint.folders import list_checkpoints, storage_of
from meshwright.checkpoint.home import download_run, follow, home_of, store_of
from meshwright.config import Config
from meshwright.errors import InputError, RunError
from meshwright.observe import events
from meshwright.observe.history import check_run_version
from meshwright.runtime.disk import write_atomically
from meshwright.runtime.environment import JOB_VARIABLE
from meshwright.runtime.session import Runtime
from meshwright.runtime.urls import Location, Url

logger = logging.getLogger(__name__)
LOCK_PATIENCE_SEC = 3  # A job that was just killed takes a moment to let go.
VIEW_PATIENCE_SEC = 10.0  # A network file system takes a moment to show another host's changes.
BEAT_SEC = 3.0
"""How often a job shows in a store that it is alive. After five silent beats, another may take its place."""
LEASE = ".lease"


class Lease:
    def __init__(self, folder: Path, store: Url | None, token: str, resources: ExitStack) -> None:
        self.folder, self._store, self._token = folder, store, token
        self._is_visible = _read(folder / LEASE).get("token") == token
        if self._is_visible:
            self._descriptor = os.open(folder, os.O_RDONLY)
            resources.callback(os.close, self._descriptor)

    def is_replaced(self) -> bool:
        """Whether another job has taken the folder."""
        return self._is_visible and _read(self.folder / LEASE).get("token", self._token) != self._token

    def require(self) -> None:
        """Ask the store too. The main rank calls this before a checkpoint counts."""
        holder = _read(self._store / LEASE) if self._store else {"token": self._token}
        if self.is_replaced() or holder.get("token") != self._token:
            raise InputError(
                f"A job on {holder.get('host', 'some host')} has taken over {self._store or self.folder}"
            )

    def has_moved(self) -> bool:
        return self._is_visible and not (self.folder / LEASE).exists()

    def find_folder(self) -> Path | None:
        """Where the folder is now, if it still exists and the system can tell."""
        with suppress(OSError):
            if _read((found := Path(f"/proc/self/fd/{self._descriptor}").readlink()) / LEASE):
                return found
        return None


@contextmanager
def holding_run(config: Config, runtime: Runtime) -> Iterator[Lease]:
    """A collective call. The main rank takes the run, and removes what a killed job half wrote."""
    folder, store, home = Path(config.run.dir), store_of(config), home_of(config)
    job, _, attempt = os.environ.get(JOB_VARIABLE, "").partition("/")
    mine = {"format_version": 1, "token": uuid.uuid4().hex, "host": socket.gethostname(), "job": job}
    mine = runtime.all_gather_objects(mine | {"attempt": int(attempt or 0)})[0]
    with ExitStack() as resources:
        with runtime.raise_on_all_ranks():
            if runtime.is_main_process:
                _take_folder(folder, mine, resources)
                if store is not None:
                    _take_store(store, folder, mine, resources)
                check_run_version(folder)
                # Reading also refuses an unknown version, before the job adds lines of its own.
                saved = {event.step for event in events.read_events(folder) if event.kind == "checkpoint"}
                storage_of(home).remove_unfinished(home / "checkpoints", saved)
        _require_one_view(home, mine["token"], runtime)
        patient = store and replace(store, patience=runtime.layout.timeout_sec / 2)
        yield Lease(folder, patient, mine["token"], resources)


def _read(lease: Location) -> dict[str, Any]:
    try:
        values = json.loads(lease.read_bytes())
    except (OSError, ValueError):
        return {}
    return values if isinstance(values, dict) else {}


def _is_earlier_attempt(holder: dict[str, Any], mine: dict[str, Any]) -> bool:
    """Whether the launchers have started this job in place of the holder."""
    return bool(mine["job"]) and holder.get("job") == mine["job"] and holder["attempt"] < mine["attempt"]


def _take_folder(folder: Path, mine: dict[str, Any], resources: ExitStack) -> None:
    """The kernel holds the lock for a process, so a dead job leaves none behind."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if _is_earlier_attempt(_read(folder / LEASE), mine):
            (folder / ".lock").unlink(missing_ok=True)  # A frozen process keeps its lock on the old file.
        try:
            # A marker file in place of the lock would outlive a job that died on another host.
            resources.enter_context(
                FileLock(folder / ".lock", LOCK_PATIENCE_SEC, thread_local=False, fallback_to_soft=False)
            )
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            logger.warning(
                "The file system of %s has no locks: a second job there would end this one.", folder
            )
        write_atomically(folder / LEASE, json.dumps(mine).encode())
    except Timeout:
        raise InputError(f"A live job is using {folder}; stop it, or use another run.dir.") from None
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"run.dir={str(folder)!r} is a file, or lies within one; give a folder.") from None
    except OSError as error:
        raise RunError(f"Cannot use run.dir={str(folder)!r}: {error.strerror}.") from None


def _take_store(store: Url, folder: Path, mine: dict[str, Any], resources: ExitStack) -> None:
    """It needs no conditional write. Of two jobs that start at once, `Lease.require` ends the earlier."""
    if list_checkpoints(folder):
        raise InputError(
            f"{folder} has checkpoints of its own. Copy the folder to {store} and remove them, "
            "or use another run.dir."
        )
    holder = _read(store / LEASE)
    if holder and not _is_earlier_attempt(holder, mine):
        beat = store / f".beats/{holder.get('token')}"
        if (first := _read(beat)) and _comes_true(lambda: _read(beat) not in (first, {}), 5 * BEAT_SEC):
            raise InputError(
                f"A live job on {holder.get('host')} is using {store}; stop it, or "
                "use another checkpoint.dir."
            )
    (store / ".beats").remove()
    try:
        resources.enter_context(_beating(store / f".beats/{mine['token']}"))
        (store / LEASE).write_bytes(json.dumps(mine).encode())
    except FileNotFoundError as error:
        raise InputError(f"Cannot write to checkpoint.dir={str(store)!r}: {error}.") from None
    if list_checkpoints(store) or (store / events.FILE).exists():  # It may have lost its checkpoints.
        if (earlier := follow(folder)) not in (folder, store):
            raise InputError(f"{folder} has the history of {earlier}; use another run.dir for {store}.")
        download_run(store, folder)


@contextmanager
def _beating(beat: Url) -> Iterator[None]:
    def write(url: Url) -> None:
        url.write_bytes(json.dumps({"time": time.time()}).encode())

    def run() -> None:
        while not stopped.wait(BEAT_SEC):
            with suppress(InputError, RunError, OSError):  # A save reports an outage.
                write(replace(beat, patience=0))
        with suppress(InputError, RunError, OSError):
            replace(beat, patience=0).remove()

    write(beat)
    stopped, thread = threading.Event(), threading.Thread(target=run, name="lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(5)


def _comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(min(0.2, seconds / 10))
    return True


def _require_one_view(home: Location, token: str, runtime: Runtime) -> None:
    """Every rank must see the main rank's lease, and the same checkpoints."""
    if not runtime.is_distributed:
        return

    def steps() -> list[int]:
        return [step for step, _ in list_checkpoints(home)]

    with runtime.raise_on_all_ranks():
        listed = steps() if runtime.is_main_process else None
    first, theirs = runtime.all_gather_objects((socket.gethostname(), listed))[0]
    who = f"Rank {runtime.rank} on {socket.gethostname()}"
    with runtime.raise_on_all_ranks():
        if not _comes_true(lambda: _read(home / LEASE).get("token") == token, VIEW_PATIENCE_SEC):
            raise InputError(
                f"{who} does not see at {home} what rank 0 on {first} has just written there. The nodes must "
                "share run.dir, or else a store as checkpoint.dir."
            )
        if not _comes_true(lambda: steps() == theirs, VIEW_PATIENCE_SEC):
            raise InputError(
                f"{who} sees the checkpoints {steps()} in {home}, and rank 0 on {first} sees {theirs}. "
                "One of them has a stale view, so nothing was changed."
            )
