"""Saying how two nodes' settings differ. No torch."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Card = Mapping[str, Any]


def show(value: object) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)[:200]


def differences(who: str, theirs: Card, first: str, ours: Card) -> str | None:
    keys = [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]
    lines = [f"  {key}: {show(theirs.get(key))} against {show(ours.get(key))}" for key in keys]
    return "\n".join([f"{who} was started with other settings than {first}:", *lines]) if keys else None


def first_difference(cards: Sequence[tuple[str, Card]]) -> str | None:
    """`cards` has each rank's host and settings."""
    first, ours = f"rank 0 on {cards[0][0]}", cards[0][1]
    found = (
        differences(f"Rank {rank} on {host}", card, first, ours) for rank, (host, card) in enumerate(cards)
    )
    return next(filter(None, found), None)
