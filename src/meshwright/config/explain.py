"""Turning pydantic's errors into messages that name the key and what would work."""

import re
import typing
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from meshwright.errors import InputError, nearest

Schema = TypeVar("Schema", bound=BaseModel)


def validate(root: type[Schema], values: dict[str, Any]) -> Schema:
    try:
        return root.model_validate(values)
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for found in error.errors():
            key, text = _explain(root, values, found)
            problems.setdefault(key, []).append(text)
    # A union fails once for each of its members; an error inside the value is the one that matters.
    lines = [
        f"{key}{'; or '.join(dict.fromkeys(texts))}"
        for key, texts in problems.items()
        if not any(other.startswith(re.split("[=:]", key)[0] + ".") for other in problems)
    ]
    raise InputError("\n".join(lines[:20]))


def takes_text(root: type[BaseModel], names: Sequence[str]) -> bool:
    """Whether the key at `names` accepts any string."""
    sections = _sections_at(root, names[:-1])
    fields = [s.model_fields[names[-1]] for s in sections if names[-1] in s.model_fields]
    return any(field.annotation is str or str in typing.get_args(field.annotation) for field in fields)


def _explain(root: type[BaseModel], values: Any, found: Any) -> tuple[str, str]:
    names = []
    for part in found["loc"]:  # Union members appear in the location too, but not in the values.
        in_list = isinstance(values, list) and isinstance(part, int) and part < len(values)
        if in_list or (isinstance(values, dict) and part in values):
            values = values[part]
            names.append(str(part))
    key = ".".join(names)
    if found["type"] == "extra_forbidden":
        return key, f" is not a setting; {_suggest(root, names)}"
    if found["type"] == "missing" and isinstance(found["loc"][-1], str):
        return ".".join([*names, found["loc"][-1]]), " is required."
    reason = found["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    if found["type"] == "model_type":
        reason = "expected a table of settings"
    if isinstance(values, dict):
        return f"{key}: " if key else "", reason
    return f"{key}={repr(values)[:200]}: ", reason


def _suggest(root: type[BaseModel], names: list[str]) -> str:
    *path, name = names
    known = [key for section in _sections_at(root, path) for key in section.model_fields]
    elsewhere = [
        f"{top}.{name}"
        for top in root.model_fields
        if any(name in section.model_fields for section in _sections_at(root, [top]))
    ]
    if close := nearest(name, known):
        elsewhere.append(".".join([*path, close]))
    if elsewhere:
        return f"did you mean {' or '.join(elsewhere)}?"
    return f"{'.'.join(path) or 'a job'} has {', '.join(known)}."


def _sections_at(root: type[BaseModel], path: Sequence[str]) -> list[type[BaseModel]]:
    sections: list[type[BaseModel]] = [root]
    for depth, name in enumerate(path):
        inner = [
            section
            for outer in sections
            if name in outer.model_fields
            for section in _sections_in(outer.model_fields[name].annotation)
        ]
        # Below the top, a name that is no field is an index or a key of the user's choosing.
        is_field = any(name in outer.model_fields for outer in sections)
        sections = inner if is_field or depth < 2 else sections
    return sections


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _sections_in(argument)
