"""Finding the parts of a conversation that a chat template left out."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from meshwright.data.conversation import Conversation
from meshwright.data.tokenizers.parts import TOOLS, Kind, Rendering, Tagger, holds, parameters_of
from meshwright.errors import InputError

OTHER_TEMPLATE = (
    'Set data.chat_template to a template that can write it, such as "plain", or data.left_out to "drop" '
    "such rows"
)


class LeftOut(InputError):
    """The chat template cannot write all of a row."""


class Loss(NamedTuple):
    message: int
    kind: Kind

    def describe(self, conversation: Conversation) -> str:
        if self.message == TOOLS:
            return "the tools, or a name or description in them"
        message = conversation.messages[self.message]
        if not message.number:
            return "the system column"
        kind = self.kind if self.kind != "content" else f"content (role {message.role})"
        return f"part of message {message.number}: its {'call' if 'name' in kind else kind}"


def lost_parts(tagger: Tagger, rendering: Rendering) -> list[Loss]:
    text, parts = rendering.text, tagger.parts
    found = {
        index
        for index, start, stop in rendering.places
        if (stop - start == len(parts[index].text) and text.startswith(parts[index].text, start))
        or holds(text[start:stop], parts[index].text)
    }
    found |= {index for index in tagger.untagged if _spelled(parts[index].text, text)}
    return [Loss(p.message, p.kind) for index, p in enumerate(parts) if p.text and index not in found]


def find_losses(conversation: Conversation, tagger: Tagger, rendering: Rendering) -> list[Loss]:
    losses = lost_parts(tagger, rendering)
    # Keys and numbers cannot carry tags, so they are looked for in the text around their message's parts.
    for index, message in enumerate(conversation.messages):
        if message.calls:
            around = _around(index, tagger, rendering)
            values = (value for call in message.calls for value in _untaggable(call["function"]["arguments"]))
            if not all(_spelled(value, around) or value in around.lower() for value in values):
                losses.append(Loss(index, "call's arguments"))
    if names := [name for tool in conversation.tools for name in parameters_of(tool)]:
        around = _around(TOOLS, tagger, rendering)
        if not all(_spelled(name, around) for name in names):
            losses.append(Loss(TOOLS, "tools"))
    return list(dict.fromkeys(losses))


def _spelled(text: str, within: str) -> bool:
    spellings = (text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1], repr(text)[1:-1])
    return any(spelling in within for spelling in spellings)


def _around(message: int, tagger: Tagger, rendering: Rendering) -> str:
    """The template's own text before and after each part of a message. All the text, if none has a place."""
    text, places = rendering
    starts, stops = [*(place.start for place in places), len(text)], [0, *(place.stop for place in places)]
    own = [at for at, place in enumerate(places) if tagger.parts[place.part].message == message]
    return "\n".join(text[stops[gap] : starts[gap]] for at in own for gap in (at, at + 1)) or text


def _untaggable(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield from _untaggable(item)
    elif isinstance(value, list):
        for item in value:
            yield from _untaggable(item)
    elif isinstance(value, int | float):
        yield json.dumps(value)
