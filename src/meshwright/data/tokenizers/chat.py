"""Finding the assistant's turns in a rendered conversation, whatever the chat template.

Few templates mark those turns, and many render a conversation's beginning differently once more turns follow.
So the conversation is rendered whole, and again with one turn replaced: what differs is that turn.
"""

import re
from typing import Any

import numpy as np

from meshwright.data.tokenizers.base import Message, Span
from meshwright.errors import InputError

_STAND_IN = {"role": "assistant", "content": "\U0010fffd"}  # A private-use character.
_QUESTION = {"role": "user", "content": "?"}


class ChatTemplate:
    """The chat template of a Transformers tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        names = "|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)"
        self._end = re.compile(rf"\s*({names})")
        self.header = ""
        """What the template writes to ask for an answer."""
        self.end_of_turn: str | None = None
        """The token that follows an answer."""
        try:
            asked = self.render([_QUESTION], add_generation_prompt=True)
            self.header = asked[_shared(asked, self.render([_QUESTION])) :]
            end = self._end.match(self.render([_QUESTION, _STAND_IN]).rpartition(_STAND_IN["content"])[2])
            self.end_of_turn = end[1] if end else None
        except InputError:
            pass  # A template that refuses so short a conversation must not keep plain text from training.

    def render(self, messages: list[Message], **options: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"the chat template fails on this conversation: {error}") from None

    def render_marked(self, messages: list[Message], tools: Any) -> tuple[str, list[Span]]:
        text = self.render(messages, tools=tools)
        spans: list[Span] = []
        previous = 0
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            other = self.render([*messages[:index], _STAND_IN, *messages[index + 1 :]], tools=tools)
            if other == text:
                raise InputError(f"the chat template leaves out message {index + 1}")
            start = _shared(text, other)
            stop = len(text) - _shared(text[start:][::-1], other[start:][::-1])
            # What a template puts between the header and the content (an empty thought) is generated too.
            if self.header.strip() and (found := text.rfind(self.header, previous, start)) >= 0:
                start = found + len(self.header)
            if end := self._end.match(text, stop):
                stop = end.end()
            elif index == len(messages) - 1:  # The template ends no turn, and the model must learn to stop.
                eos = self._tokenizer.eos_token or ""
                text += "" if eos in text[stop:] else eos
                stop = len(text)
            if message.get("weight") != 0:
                spans.append((start, stop))
            previous = stop
        return text, spans


def _shared(one: str, other: str) -> int:
    """The length of the common beginning."""
    length = min(len(one), len(other))
    a, b = (np.frombuffer(text[:length].encode("utf-32-le"), np.uint32) for text in (one, other))
    differences = np.flatnonzero(a != b)
    return int(differences[0]) if len(differences) else length
