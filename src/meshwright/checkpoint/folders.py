"""The checkpoints of a run as folders on a disk or prefixes in a store, and what differs between the two.

No torch.
"""

import fcntl
import itertools
import logging
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from meshwright.runtime.disk import flush
from meshwright.runtime.urls import Location, Url

logger = logging.getLogger(__name__)
MANIFEST = "manifest.json"
_NAME = re.compile(r"step-([0-9]{6,})(\.damaged-[0-9]+)?")


class NotPlain(OSError):
    """A link could lead out of the folder."""


class Disk:
    """A checkpoint is written under a hidden name, and committed by a rename."""

    def names(self, checkpoints: Any) -> list[str]:
        return [path.name for path in checkpoints.glob("step-*")]

    def holds_files(self, folder: Any) -> bool:
        return (folder / MANIFEST).exists() or any(folder.glob("rank-*.safetensors"))

    def is_gone(self, folder: Any) -> bool:
        return not os.path.lexists(folder)

    def size(self, file: Any) -> int:
        if not stat.S_ISREG((status := file.lstat()).st_mode):
            raise NotPlain
        return status.st_size

    def begin(self, folder: Any) -> tuple[Any, str]:
        """Where the files go, and what ends their names."""
        if folder.exists():
            raise ValueError("it exists already")
        (scratch := scratch_name(folder)).mkdir(parents=True)
        return scratch, ""

    @contextmanager
    def writing(self, file: Any) -> Iterator[Path]:
        """The local path to write this file to."""
        if not file.parent.is_dir():
            raise ValueError(
                "it does not see rank 0's folder, and run.dir must be on a disk that all ranks share"
            )
        yield file
        file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors ignores the umask.
        flush(file)

    def commit(self, scratch: Any, folder: Any, manifest: bytes) -> None:
        (scratch / MANIFEST).write_bytes(manifest)
        flush(scratch / MANIFEST)
        flush(scratch)
        scratch.rename(folder)
        flush(folder.parent)

    def abandon(self, scratch: Any) -> None:
        shutil.rmtree(scratch, ignore_errors=True)

    def local_copy(self, file: Any, resources: ExitStack) -> Path:
        return file

    def hold(self, folder: Any, resources: ExitStack) -> None:
        """Keep `remove` from this checkpoint while it is read, where the file system has locks."""
        with suppress(OSError):
            descriptor = os.open(folder / MANIFEST, os.O_RDONLY | os.O_NONBLOCK)
            resources.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def remove(self, folder: Any) -> None:
        """A checkpoint that is being read is left for the next time."""
        with ExitStack() as resources:
            try:
                fcntl.flock(
                    resources.enter_context((folder / MANIFEST).open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB
                )
            except BlockingIOError:
                return
            except OSError:  # It has no manifest, or the file system no locks.
                pass
            scratch = folder.rename(scratch_name(folder))
        scratch.unlink() if scratch.is_symlink() else shutil.rmtree(scratch)

    def remove_unfinished(self, checkpoints: Any, committed: Collection[int]) -> None:
        """`committed` has the steps that the run is known to have saved."""
        for path in checkpoints.glob(".step-*.partial"):
            shutil.rmtree(path, ignore_errors=True)

    def move(self, folder: Any, target: Any) -> None:
        folder.rename(target)


class ObjectStore(Disk):
    """A checkpoint exists while its manifest does, which is written last and removed first."""

    def names(self, checkpoints: Url) -> list[str]:
        return [name.partition("/")[0] for name in checkpoints.files() if name.partition("/")[2] == MANIFEST]

    def holds_files(self, folder: Url) -> bool:
        return (folder / MANIFEST).exists()

    def is_gone(self, folder: Url) -> bool:
        return not self.holds_files(folder)

    def size(self, file: Url) -> int:
        return file.info()["size"]

    def begin(self, folder: Url) -> tuple[Url, str]:
        """Each attempt has its own names, so that a job which was replaced cannot overwrite a later one's."""
        if self.holds_files(folder):
            raise ValueError("it exists already")
        return folder, f"-{uuid.uuid4().hex[:8]}"

    @contextmanager
    def writing(self, file: Url) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="meshwright-") as folder:
            yield (local := Path(folder, file.name))
            file.upload(local)

    def commit(self, scratch: Url, folder: Url, manifest: bytes) -> None:
        (folder / MANIFEST).write_bytes(manifest)

    def abandon(self, scratch: Url) -> None:
        """The store may be why it failed. The next start removes the files."""

    def local_copy(self, file: Url, resources: ExitStack) -> Path:
        folder = resources.enter_context(tempfile.TemporaryDirectory(prefix="meshwright-"))
        file.download(local := Path(folder, file.name))
        return local

    def hold(self, folder: Url, resources: ExitStack) -> None:
        """A store has no locks."""

    def remove(self, folder: Url) -> None:
        (folder / MANIFEST).remove()
        folder.remove()

    def remove_unfinished(self, checkpoints: Url, committed: Collection[int]) -> None:
        listed = [step for step, _ in list_checkpoints(checkpoints.parent)]
        folders = {name.partition("/")[0] for name in checkpoints.files()} - set(self.names(checkpoints))
        for match in (match for match in map(_NAME.fullmatch, folders) if match and not match[2]):
            step, folder = int(match[1]), checkpoints / match[0]
            if step not in committed or step < max(listed, default=0):  # A save or a removal was cut short.
                folder.remove()
            elif listed:
                logger.warning(
                    "%s has no %s. Keeping it as %s.", folder.name, MANIFEST, set_aside(folder).name
                )

    def move(self, folder: Url, target: Url) -> None:
        for name in sorted(folder.files(), key=MANIFEST.__eq__):
            (folder / name).copy_to(target / name)
        self.remove(folder)


def storage_of(location: Location) -> Disk:
    return ObjectStore() if isinstance(location, Url) else Disk()


def checkpoint_folder(home: Any, step: int) -> Any:
    """`home` is the run's folder, or its `checkpoint.dir`."""
    return home / "checkpoints" / f"step-{step:06d}"


def list_checkpoints(home: Any, *, set_aside: bool = False) -> list[tuple[int, Any]]:
    """List steps and folders, oldest first: the usable ones, or those that a resume set aside as damaged."""
    matches = filter(None, map(_NAME.fullmatch, storage_of(home).names(home / "checkpoints")))
    return sorted((int(m[1]), home / "checkpoints" / m[0]) for m in matches if bool(m[2]) == set_aside)


def scratch_name(folder: Path) -> Path:
    """A hidden name for a folder that is being written or removed, so that no reader sees half of it."""
    return folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")


def set_aside(folder: Location) -> Location:
    """Move a damaged checkpoint out of the way of saving and pruning."""
    storage, names = (
        storage_of(folder),
        (folder.parent / f"{folder.name}.damaged-{n}" for n in itertools.count(1)),
    )
    storage.move(folder, target := next(filter(storage.is_gone, names)))
    return target
