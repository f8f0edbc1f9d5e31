"""Paths and URLs as users write them."""

import os
import re
from pathlib import Path

from meshwright.errors import InputError

TAKES_URLS = "Only checkpoint.dir, checkpoint.branch_from, export.dir and the paths of data may be URLs"
_URL = re.compile(r"([A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]+://")
_FLATTENED_URL = re.compile(r"(s3a?|gc?s|az|abfss?|https?|hf):/")  # `Path` keeps one of the slashes.


def is_url(path: object) -> bool:
    return bool(_URL.match(str(path)))


def check_url(url: str, what: str) -> None:
    """A job's settings are logged and stored, so no URL may hold a secret. Nor does the error repeat it."""
    if re.match(r"[^/]*://[^/@]*:[^@]*@|(https?|s3a?|gc?s)://[^/]*@", url, re.IGNORECASE) or re.search(
        r"\?.*=", url
    ):
        raise InputError(
            f"{what} seems to hold credentials or options. Give those in the store's usual places, such as "
            "AWS_ACCESS_KEY_ID, AWS_ENDPOINT_URL or ~/.aws."
        )
    if "::" in url.partition("://")[0]:
        raise InputError(f"{what} is a chained URL; give that of the store itself.")


def expanded(path: str | Path) -> Path:
    """The path with `~` expanded. `~name` stays as it is if there is no such user, as in a shell."""
    if is_url(path) or _FLATTENED_URL.match(str(path)):
        raise InputError(
            f"A local path is needed in place of the {str(path).partition(':')[0]} URL. {TAKES_URLS}."
        )
    return Path(os.path.expanduser(path))  # noqa: PTH111 (`Path.expanduser` would raise)


def absolute(path: str) -> str:
    """A path that means the same from any working directory. A URL does already."""
    return path if is_url(path) else str(expanded(path).absolute())


def cache_root(cache_dir: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "meshwright"
    return expanded(cache_dir or os.environ.get("MESHWRIGHT_CACHE") or default).absolute()
