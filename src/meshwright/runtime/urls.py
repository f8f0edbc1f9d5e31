"""Objects in a store that fsspec can reach. Passing errors are retried. No torch."""

import logging
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from meshwright.config.paths import check_url, expanded, is_url
from meshwright.errors import InputError, RunError
from meshwright.runtime.disk import write_atomically

logger = logging.getLogger(__name__)
T = TypeVar("T")
PATIENCE_SEC = 60.0


@dataclass(frozen=True, order=True)
class Url:
    """It has the members of `Path` that code for both needs. A missing object is a `FileNotFoundError`."""

    text: str
    patience: float | None = field(default=None, compare=False)
    """For how many seconds a call is tried again. Default: `PATIENCE_SEC`."""

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return replace(self, text=f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return replace(self, text=self.text.rpartition("/")[0])

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        return self._call(lambda fs, path: fs.cat_file(path, start=start, end=stop))

    def write_bytes(self, content: bytes) -> None:
        """A reader sees all of an object or none."""

        def write(fs: Any, path: str) -> None:
            if _is_local(fs):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(Path(path), content, durable=True)
            else:
                fs.pipe_file(path, content)

        self._call(write)

    def upload(self, file: Path) -> None:
        def put(fs: Any, path: str) -> None:
            if _is_local(fs):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            fs.put_file(str(file), path)

        self._call(put)

    def download(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self._call(lambda fs, path: fs.get_file(path, str(file)))

    def exists(self) -> bool:
        try:
            return self.info() is not None
        except FileNotFoundError:
            return False

    def info(self) -> dict[str, Any]:
        return self._call(lambda fs, path: fs.info(path))

    def files(self) -> dict[str, dict[str, Any]]:
        """What the store knows of each object below this prefix, by its name from here on."""

        def find(fs: Any, path: str) -> dict[str, dict[str, Any]]:
            found = fs.find(path, detail=True).items()
            prefix = path.rstrip("/") + "/"
            return {
                name.removeprefix(prefix): info
                for name, info in found
                if name.startswith(prefix) and info["type"] == "file"
            }

        try:
            return self._call(find)
        except FileNotFoundError:
            return {}

    def copy_to(self, other: "Url") -> None:
        def copy(fs: Any, path: str) -> None:
            target = other._open()[1]
            if _is_local(fs):
                Path(target).parent.mkdir(parents=True, exist_ok=True)
            fs.cp_file(path, target)

        self._call(copy)

    def remove(self) -> None:
        """Remove an object, or all below a prefix, if there are any."""

        def remove(fs: Any, path: str) -> None:
            if _is_local(fs) and Path(path).is_dir():
                shutil.rmtree(path)
            else:
                fs.rm(path, recursive=True)

        try:
            self._call(remove)
        except FileNotFoundError:
            return

    def _open(self) -> tuple[Any, str]:
        import fsspec

        try:
            return fsspec.core.url_to_fs(self.text, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            advice = "pip install 'meshwright[s3]'" if self.text.startswith("s3") else error
            raise InputError(
                f"{self} needs another package, or is no URL that fsspec knows: {advice}"
            ) from None

    def _call(self, action: Callable[[Any, str], T]) -> T:
        fs, path = self._open()
        patience = PATIENCE_SEC if self.patience is None else self.patience
        began, pause = time.monotonic(), 0.2
        while True:
            try:
                return action(fs, path)
            except FileNotFoundError:
                raise
            except Exception as error:  # The stores' clients have no common base for their errors.
                cause = f"{type(error).__name__}: {error}"
                if (
                    isinstance(error, PermissionError | NotImplementedError)
                    or "Credentials" in type(error).__name__
                ):
                    raise InputError(f"The store refuses {self} ({cause}).") from None
                if time.monotonic() - began >= patience:
                    raise RunError(f"The store has failed on {self} for {patience:g} s ({cause})") from None
                if pause == 0.2:
                    logger.warning(
                        "The store fails on %s (%s). Trying for up to %g s.", self, cause, patience
                    )
            time.sleep(pause := min(2 * pause, 5))


Location = Path | Url


def locate(path: str | Location) -> Location:
    if isinstance(path, Url):
        return path
    if not is_url(path):
        return expanded(path)
    check_url(str(path), "The URL")
    return Url(str(path).rstrip("/"))


def _is_local(fs: Any) -> bool:
    """A `file://` URL stands for a store on a disk, which has folders and no atomic writes."""
    return bool(getattr(fs, "local_file", False))
