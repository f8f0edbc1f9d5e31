"""Finding what the assistant generates in a rendered conversation, where the template does not mark it.

A turn starts where the template's prompt for it ends. It stops where the template would stop if the turn were
the last, and at its first end token. Many templates write a conversation's beginning differently once more
turns follow, so only the text from the nearest part on is compared.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from meshwright.data.tokenizers.drafts import Draft
from meshwright.data.tokenizers.parts import Dicts, Place, Rendering

_STAND_IN = "\U0010fffd"  # A private-use character.


class Turn(NamedTuple):
    """A range of text that the assistant generates. A message has two if a result stands inside it."""

    message: int
    start: int
    stop: int


class SpecialTokens:
    """A tokenizer's added tokens, and what a template does with them."""

    def __init__(self, names: Iterable[str], eos: str | None) -> None:
        self._names = tuple(sorted((name for name in names if name.strip()), key=len, reverse=True))
        pattern = "|".join(map(re.escape, self._names)) or "(?!)"
        self._next = re.compile(rf"\s*({pattern})")
        self._word = re.compile(rf"{pattern}|<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
        self.eos = eos
        self.end_of_turn: str | None = None
        """The token with which the template ends an answer."""
        self.end_of_earlier_turn: str | None = None
        """The token that takes its place before another turn, in the few templates that have one."""
        self.has_prompt = True
        """Whether the template writes anything to ask for an answer."""

    def learn_from(self, draft: Draft) -> None:
        """Find the end token and the prompt from a conversation of two questions and their answers."""
        self.has_prompt = draft.render(draft.messages[:1], prompt=True) != draft.render(draft.messages[:1])
        answer = next((place for place in draft.places if draft.part_at(place).message == 1), None)
        if answer is None or (when_last := _after(draft.render(draft.messages[:2]), answer)) is None:
            return
        when_followed = draft.text[answer.stop :]
        if (end := self._next.match(when_last)) is None:
            return
        # An answer may be closed by several tokens, and the conversation by the tokenizer's end token.
        shared = self.shared(when_last, when_followed)
        if when_last[shared:].strip() in ("", self.eos):
            while end[1] != self.eos and (following := self._next.match(when_last, end.end(), shared)):
                end = following
        self.end_of_turn = end[1]
        if end.end() > shared and (other := self._next.match(when_followed)):
            self.end_of_earlier_turn = other[1]

    @property
    def ends(self) -> tuple[str, ...]:
        return tuple(token for token in (self.end_of_turn, self.eos) if token)

    def is_before(self, text: str, at: int) -> bool:
        """Whether a special token comes last before this place, apart from spaces."""
        tail = text[max(at - 200, 0) : at].rstrip()
        return tail.endswith(self.ends) or tail.endswith(self._names)

    def after(self, text: str, at: int) -> int:
        """The end of the special token that comes next, apart from spaces; `at` if there is none."""
        found = self._next.match(text, at)
        return found.end() if found else at

    def shared(self, one: str, other: str) -> int:
        """The length of the common beginning, which does not stop inside a word or a token."""
        length = 0
        for a, b in zip(self._word.finditer(one), self._word.finditer(other), strict=False):
            if a[0] != b[0]:
                break
            length = a.end()
        return length


class TurnFinder:
    """Finds the turns of one conversation."""

    def __init__(self, draft: Draft, tokens: SpecialTokens) -> None:
        self._text, self._places, self._parts = draft.text, draft.places, draft.tagger.parts
        self._messages, self._render, self._tokens = draft.messages, draft.render, tokens

    def turns(self) -> list[Turn]:
        turns: list[Turn] = []
        for index, message in enumerate(self._messages):
            if message["role"] != "assistant":
                continue
            for number, run in enumerate(self._runs(index)):
                start = self._places[run.start].start if number else self._start(index, run)
                start = max(start, turns[-1].stop if turns else 0)
                turns.append(Turn(index, start, max(start, self._stop(index, run, start))))
        return turns

    def _runs(self, index: int) -> list[range]:
        """The ranges of places that hold this message's parts and nothing else."""
        runs: list[range] = []
        seen: set[int] = set()
        interrupted = True
        for at, place in enumerate(self._places):
            part = self._parts[place.part]
            if part.message != index or not part.is_generated:
                interrupted = True
            elif place.part not in seen:  # A result's header may repeat the name of its call.
                seen.add(place.part)
                runs.append(range(at if interrupted else runs.pop().start, at + 1))
                interrupted = False
        if runs:
            return runs
        earlier = [at for at, place in enumerate(self._places) if self._parts[place.part].message < index]
        at = max(earlier, default=-1) + 1
        return [range(at, at)]

    def _start(self, index: int, run: range) -> int:
        before = self._places[run.start - 1] if run.start else None
        at = before.stop if before else 0
        header = self._text[at : self._begin_of(run.start)]
        earlier = self._messages[:index]
        prompt = _after(self._render(earlier, prompt=True), before) if self._tokens.has_prompt else None
        if prompt is not None and header.startswith(prompt):
            return at + len(prompt)
        # The prompt is not in the text, so the turn starts where it differs from an answer of plain text.
        stand_in: dict[str, Any] = {"role": "assistant", "content": _STAND_IN}
        if isinstance(self._messages[0]["content"], list):
            stand_in["content"] = [{"type": "text", "text": _STAND_IN}]
        answered = self._render([*earlier, stand_in, *self._messages[index + 1 :]])
        answered = answered or self._render([*earlier, stand_in])  # A result may need its call.
        others = [other for other in (prompt, _after(answered, before)) if other is not None]
        return at + max((self._tokens.shared(header, other) for other in others), default=len(header))

    def _stop(self, index: int, run: range, start: int) -> int:
        last = self._places[run.stop - 1] if run.stop else None
        at = last.stop if last else 0
        following = self._text[at : self._begin_of(self._next_foreign(index, run.stop))]
        closing = _after(self._render(self._up_to(index, run)), last, first=bool(run))
        length = len(following) if closing is None else self._tokens.shared(following, closing)
        skipped = max(start - at, 0)  # Without a part of its own, the turn is measured from an earlier one.
        found = [(following.find(end, skipped, length), len(end)) for end in self._tokens.ends]
        if stops := [begin + size for begin, size in found if begin >= 0]:
            return at + min(stops)
        stop = at + max(skipped, 0 if closing is None else len(following[:length].rstrip()))
        after = min(self._tokens.after(self._text, stop), at + len(following))
        is_closed = (
            self._tokens.end_of_turn and stop > max(at, start) and self._tokens.is_before(self._text, stop)
        )
        if is_closed and self._text[stop:after].strip() != self._tokens.end_of_earlier_turn:
            return stop
        return after  # In a template that writes no end, the next role's token is what ends a turn.

    def _begin_of(self, at: int) -> int:
        return self._places[at].start if at < len(self._places) else len(self._text)

    def _next_foreign(self, index: int, at: int) -> int:
        """The first place from `at` on that is not of a part that this message generates."""
        while at < len(self._places):
            part = self._parts[self._places[at].part]
            if part.message != index or not part.is_generated:
                break
            at += 1
        return at

    def _up_to(self, index: int, run: range) -> Dicts:
        """The conversation as it is when this run ends, without what the template writes after a result."""
        message = dict(self._messages[index])
        later = [self._parts[place.part] for place in self._places[self._next_foreign(index, run.stop) :]]
        kinds = {part.kind for part in later if part.message == index}
        if "result" in kinds:
            del message["tool_responses"]
        if "content" in kinds:
            message["content"] = ""
        return [*self._messages[:index], message]


def _after(rendering: Rendering | None, place: Place | None, first: bool = False) -> str | None:
    """Another rendering's text after the last, or the first, place of the same part."""
    if rendering is None or place is None:
        return rendering.text if rendering else None
    stops = [other.stop for other in rendering.places if other.part == place.part]
    return rendering.text[stops[0 if first else -1] :] if stops else None
