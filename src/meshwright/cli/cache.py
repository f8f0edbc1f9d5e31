"""`meshwright cache`."""

from typing import Annotated

import typer

from meshwright.errors import InputError


def cache(
    folder: Annotated[
        str | None, typer.Argument(metavar="[DIR]", help="A job's data.cache_dir. Default: the usual cache.")
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove the entries whose files have changed or gone.")
    ] = False,
    unused_days: Annotated[
        float | None, typer.Option(min=0, help="With --prune, also those that no job opened for this long.")
    ] = None,
) -> None:
    """List the cache of tokenized data, or prune it. What a running job uses is never removed."""
    from meshwright.config.paths import cache_root
    from meshwright.tools.cache import print_cache, prune_cache

    if unused_days is not None and not prune:
        raise InputError("--unused-days has no effect without --prune.")
    root = cache_root(folder)
    if folder is not None and not root.is_dir():
        raise InputError(f"{root} is not a folder; give a job's data.cache_dir.")
    if prune:
        prune_cache(root, unused_days)
    else:
        print_cache(root)
