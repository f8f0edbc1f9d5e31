"""Following each part of a conversation through a chat template, which may be any program.

Each part (a content, a thought, a call's name or argument) is given to the template between two tags. Where
the output without the tags is the real text, they show where each part went, and which parts went nowhere.
"""

import html
import json
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from meshwright.data.conversation import Conversation, Message, numbered_id

Dicts = list[dict[str, Any]]
Kind = Literal["content", "reasoning", "empty content", "call's name", "call's arguments", "result", "tools"]
Group = tuple[str, Kind]
"""A role and a kind of part."""
Style = Literal["whole", "inner", "none"]
"""Where a part's tags go. A template that looks at a text's ends must find them as they are."""

TOOLS = -1
"""Stands for a message's index in a part of the tools."""

# Digits pass through JSON, repr and a change of case. Only the first is a 9, so no digit of the text beside a
# tag can shift a match. They are random so that no text holds them; no result depends on them.
_TAG = "9" + "".join(secrets.choice("012345678") for _ in range(20))
_TAGS = re.compile(_TAG + r"(\d{8})")
_THINK = re.compile(r"(\A\s*<think>|</think>)")
_MARKUP = r"(?:\s|<[^<>\s]{1,40}>|/\w{1,20}\b)"
_MARKUP_AT_START, _MARKUP_AT_END = re.compile(_MARKUP + "*"), re.compile(_MARKUP + r"{1,20}\Z")


@dataclass(frozen=True)
class Form:
    """The choices in which templates differ about their input. The defaults suit most."""

    string_arguments: bool = False
    null_content: bool = False
    """Whether a message that only calls has None as its content."""
    numbered_ids: bool = False
    content_parts: bool = False
    reasoning_part: bool = False


class Part(NamedTuple):
    message: int
    role: str
    kind: Kind
    text: str

    @property
    def is_generated(self) -> bool:
        return self.role == "assistant" and self.kind != "result"


class Place(NamedTuple):
    """Where the part with this index stands in a text."""

    part: int
    start: int
    stop: int


class Rendering(NamedTuple):
    text: str
    places: list[Place]


Tag = Callable[[str, int, str, Kind], str]


class Tagger:
    """Puts tags around texts, and keeps the list of parts."""

    def __init__(self, styles: dict[Group, Style], default: Style = "whole") -> None:
        self._styles, self._default = styles, default
        self.parts: list[Part] = []
        self.untagged: set[int] = set()

    def __call__(self, text: str, message: int, role: str, kind: Kind) -> str:
        style = self._styles.get((role, kind), self._default)
        start, stop = len(text) - len(text.lstrip()), len(text.rstrip())  # Many templates trim.
        if style != "whole":
            start = _MARKUP_AT_START.match(text).end()  # type: ignore[union-attr]
            end = _MARKUP_AT_END.search(text, max(start, len(text) - 200))
            stop = end.start() if end else len(text)
        stop = max(start, stop)
        if start == stop and kind != "empty content":
            return text
        index = len(self.parts)
        self.parts.append(Part(message, role, kind, text[start:stop]))
        if style == "none":
            self.untagged.add(index)
            return text
        tag = f"{_TAG}{index:08}"
        return "".join((text[:start], tag, self.parts[-1].text, tag, text[stop:]))


def untagged(text: str, message: int, role: str, kind: Kind) -> str:
    return text


def remove_tags(output: str) -> Rendering:
    pieces = _TAGS.split(output)
    texts, tags = pieces[::2], pieces[1::2]
    places, at, index = [], len(texts[0]), 0
    while index < len(tags):
        length = len(texts[index + 1])
        if tags[index + 1 : index + 2] == [tags[index]]:
            places.append(Place(int(tags[index]), at, at + length))
            index += 1
            length += len(texts[index + 1])
        at, index = at + length, index + 1
    return Rendering("".join(texts), places)


def is_misprinted(output: str) -> bool:
    """Whether a template printed a list of content parts as Python or JSON, instead of the text in it."""
    return re.search(rf"""(['"])(text|thinking)\1: ?['"][^'"]*{_TAG}""", output) is not None


def holds(written: str, text: str) -> bool:
    """Whether all of `text` is in `written`, which may escape it or change its case and spacing."""
    if text in written or json.dumps(text)[1:-1] in written or repr(text)[1:-1] in written:
        return True
    if json.dumps(text, ensure_ascii=False)[1:-1] in written:
        return True
    letters = iter(html.unescape(written).casefold())
    return all(letter in letters for letter in html.unescape(text).casefold() if not letter.isspace())


def template_input(conversation: Conversation, form: Form, tag: Tag) -> tuple[Dicts, Dicts | None]:
    """The messages and tools that a template is given."""
    messages = [_message(message, index, form, tag) for index, message in enumerate(conversation.messages)]
    if form.numbered_ids:
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        ids = {call["id"]: numbered_id(number) for number, call in enumerate(calls, 1)}
        for call in calls:
            call["id"] = ids[call["id"]]
        for message in messages:
            if isinstance(message.get("tool_call_id"), str):
                message["tool_call_id"] = ids.get(message["tool_call_id"], message["tool_call_id"])
    return messages, [_tool(tool, tag) for tool in conversation.tools] or None


def _message(message: Message, index: int, form: Form, tag: Tag) -> dict[str, Any]:
    role = message.role
    reasoning = message.reasoning and tag(message.reasoning, index, role, "reasoning")
    text = _content(message, index, tag)
    content: Any = [{"type": "text", "text": text}] if form.content_parts else text
    fields = {"role": role, "content": content, **message.extra}
    if reasoning and form.reasoning_part:
        fields["content"] = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]
    elif reasoning:
        fields |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
    if message.calls:
        fields["tool_calls"] = [_call(call, index, form, tag) for call in message.calls]
        if form.null_content and not text and not form.reasoning_part:
            fields["content"] = None
    if isinstance(results := fields.get("tool_responses"), list):  # Gemma puts results beside their calls.
        fields["tool_responses"] = [
            result | {"response": _tag_strings(result["response"], lambda s: tag(s, index, role, "result"))}
            if isinstance(result, dict) and "response" in result
            else result
            for result in results
        ]
    return fields


def _content(message: Message, index: int, tag: Tag) -> str:
    role, text = message.role, message.content
    if role == "assistant" and "</think>" in text:
        *thoughts, answer = _THINK.split(text)
        for at in range(0, len(thoughts), 2):
            thoughts[at] = tag(thoughts[at], index, role, "reasoning")
        return "".join(thoughts) + tag(answer, index, role, "content")
    if (not text or text.isspace()) and not (message.calls or message.reasoning or role == "system"):
        return tag(text, index, role, "empty content")
    return tag(text, index, role, "result" if role == "tool" else "content")


def _call(call: dict[str, Any], index: int, form: Form, tag: Tag) -> dict[str, Any]:
    name = tag(call["function"]["name"], index, "assistant", "call's name")
    arguments = _tag_strings(
        call["function"]["arguments"], lambda text: tag(text, index, "assistant", "call's arguments")
    )
    if form.string_arguments and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return call | {"function": {"name": name, "arguments": arguments}}


def _tag_strings(value: Any, tag: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _tag_strings(item, tag) for key, item in value.items()}
    if isinstance(value, list):
        return [_tag_strings(item, tag) for item in value]
    return tag(value) if isinstance(value, str) else value


def _tool(tool: dict[str, Any], tag: Tag) -> dict[str, Any]:
    """Tag a function's name and description, and the descriptions of its parameters."""

    def tagged(schema: Any, *keys: str) -> Any:
        if not isinstance(schema, dict):
            return schema
        texts = {key: schema[key] for key in keys if isinstance(schema.get(key), str)}
        return schema | {key: tag(text, TOOLS, "", "tools") for key, text in texts.items()}

    if "function" not in tool:
        return tagged(tool, "type")
    function = tagged(tool["function"], "name", "description")
    if properties := parameters_of(tool):
        described = {name: tagged(schema, "description") for name, schema in properties.items()}
        function["parameters"] = function["parameters"] | {"properties": described}
    return tool | {"function": function}


def parameters_of(tool: dict[str, Any]) -> dict[str, Any]:
    schema = tool.get("function", {}).get("parameters")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties if isinstance(properties, dict) else {}
