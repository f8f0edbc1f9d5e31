"""The errors that reach a user as a message, without a traceback, and helpers for their wording."""

import difflib
from collections.abc import Collection, Iterable


class InputError(ValueError):
    """A config, file or argument cannot be used. Commands exit with status 2."""


class RunError(RuntimeError):
    """A run failed for a cause that the message explains. Commands exit with status 1."""


def list_names(names: Collection[str], limit: int = 12) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(sorted(names)[:limit]) + more


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` is most likely a misspelling of, if any is close."""
    return next(iter(difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.6)), None)


def check_version(what: object, found: object, known: int) -> None:
    """Refuse stored data whose `format_version` this release cannot read."""
    if found != known:
        raise InputError(f"{what} has format_version {found!r}; this meshwright reads {known}.")
