"""Name patterns, as `model.freeze` and `optimizer.groups` use them."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from meshwright.errors import InputError, nearest


def matches(name: str, pattern: str) -> bool:
    """Whether a pattern, which may hold wildcards, matches consecutive dotted parts of the name."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def check_matched(setting: str, patterns: Iterable[str], names: Collection[str]) -> None:
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            close = nearest(pattern, {part for name in names for part in name.split(".")})
            hint = f"; did you mean {close!r}?" if close else "."
            raise InputError(f"{setting}: {pattern!r} matches no weight{hint}")
