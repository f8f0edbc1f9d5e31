"""A conversation in the one form that every file's spelling is read into."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from meshwright.config.data import LearnTurns


@dataclass(slots=True)
class Message:
    role: str
    """`system`, `developer`, `user`, `assistant` or `tool`."""
    content: str
    number: int
    """The message's place in its row, from 1, for an error."""
    learned: bool = False
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    """Each is `{"id": ..., "type": "function", "function": {"name": ..., "arguments": ...}}`."""
    extra: dict[str, Any] = field(default_factory=dict)
    """The message's other keys, which go to the chat template as they are."""


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    exchange: bool = False
    """Whether the row is a prompt and a completion as strings, which need no chat template."""

    def to_learn(self, turns: LearnTurns) -> Iterator["Conversation"]:
        """The rows that `data.learn_turns` makes of this conversation."""
        learned = [index for index, message in enumerate(self.messages) if message.learned]
        if turns == "all" or not learned:
            yield self
        elif turns == "each":
            yield from (self._learning(index, index) for index in learned)
        else:
            questions = [index for index in range(learned[-1]) if self.messages[index].role == "user"]
            yield self._learning(max(questions, default=0), learned[-1])

    def _learning(self, first: int, last: int) -> "Conversation":
        """The messages up to `last`, of which none before `first` is learned."""
        context = [replace(message, learned=False) for message in self.messages[:first]]
        return replace(self, messages=context + self.messages[first : last + 1])


def numbered_id(number: int) -> str:
    """An id for a call: nine letters and digits, as the strictest templates require."""
    return f"call{number:05}"
