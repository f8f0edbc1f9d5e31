"""Taking a run's folder, so that only one job writes in it."""

import errno
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from meshwright.checkpoint.folders import remove_scratch
from meshwright.errors import InputError, RunError
from meshwright.observe.events import read_events
from meshwright.observe.history import check_run_version
from meshwright.runtime.session import Runtime

logger = logging.getLogger(__name__)
LOCK_PATIENCE_SEC = 3  # A job that was just killed takes a moment to let go.


@contextmanager
def holding_run(run_dir: Path, runtime: Runtime) -> Iterator[None]:
    """A collective call. The main rank locks the folder, and removes what a killed job half wrote."""
    with ExitStack() as resources:
        with runtime.raise_on_all_ranks():
            if runtime.is_main_process:
                _lock(run_dir, resources)
                check_run_version(run_dir)
                read_events(run_dir)  # This refuses an unknown version before the job adds lines of its own.
                remove_scratch(run_dir)
        yield


def _lock(run_dir: Path, resources: ExitStack) -> None:
    """The kernel holds this lock for a process, so a dead job leaves none behind."""
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        # A marker file in place of the lock would outlive a job that died on another host.
        resources.enter_context(
            FileLock(run_dir / ".lock", LOCK_PATIENCE_SEC, thread_local=False, fallback_to_soft=False)
        )
    except Timeout:
        raise InputError(f"A live job is using {run_dir}; stop it, or use another run.dir.") from None
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"run.dir={str(run_dir)!r} is a file, or lies within one; give a folder.") from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise RunError(f"Cannot use run.dir={str(run_dir)!r}: {error.strerror}.") from None
        logger.warning("The file system of %s has no locks: nothing keeps a second job out of it.", run_dir)
