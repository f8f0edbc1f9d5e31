"""`make docs`: write docs/config.md from the schema."""

import json
import typing
from pathlib import Path

from pydantic import BaseModel

from meshwright.config import Config

PAGE = Path(__file__).parents[2] / "docs" / "config.md"


def sections_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from sections_in(argument)


def choices_in(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        yield from typing.get_args(annotation)
    elif annotation is not bool:
        for argument in typing.get_args(annotation):
            yield from choices_in(argument)


def table(title, section, seen):
    lines, inner = (
        [f"## {title}", "", " ".join(section.__doc__.split()), "", "| Key | Default | |", "|---|---|---|"],
        [],
    )
    for key, field in section.model_fields.items():
        assert field.description, f"{section.__name__}.{key} has no docstring."
        default = field.get_default(call_default_factory=True)
        shown = "required" if field.is_required() else "" if default is None else f"`{json.dumps(default)}`"
        text = " ".join(field.description.split())
        if len(choices := list(choices_in(field.annotation))) > 1:
            text += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
        lines.append(f"| `{key}` | {shown} | {text.replace('|', '&#124;')} |")
        for nested in sections_in(field.annotation):
            if nested not in seen:
                seen.add(nested)
                inner.append(
                    (
                        f"A table in {title} `{key}`" if title.startswith("`") else f"A table in `{key}`",
                        nested,
                    )
                )
    return [*lines, "", *(line for name, nested in inner for line in table(name, nested, seen))]


def page():
    lines = [
        "# Config reference",
        "",
        "`make docs` writes this page from the schema. [First run](first-run.md#change-the-job)",
    ]
    lines += ["explains job files and overrides. A key with no default shown is unset.", ""]
    seen = set()
    for name, field in Config.model_fields.items():
        lines += table(f"`[{name}]`", next(sections_in(field.annotation)), seen)
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
