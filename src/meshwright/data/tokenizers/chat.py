"""Turning a conversation into a chat template's text and the spans of it that are learned."""

import bisect
import contextlib
import itertools
import re
from dataclasses import replace
from typing import Any

from meshwright.data.conversation import Conversation, Message
from meshwright.data.remarks import Remarks
from meshwright.data.tokenizers.base import Span
from meshwright.data.tokenizers.drafts import Draft, Renderer, best_draft
from meshwright.data.tokenizers.losses import OTHER_TEMPLATE, LeftOut
from meshwright.data.tokenizers.parts import template_input, untagged
from meshwright.data.tokenizers.turns import SpecialTokens, Turn, TurnFinder

REMEMBERED_SHAPES = 4096


class ChatTemplate:
    """The chat template of a Transformers tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._renderer = Renderer(tokenizer)
        self.words = frozenset(re.findall(r"\w+", " ".join(self._renderer.sources)))
        """Every name in the template. An option of another name has no effect."""
        added = (token.content for token in tokenizer.added_tokens_decoder.values())
        self.tokens = SpecialTokens(added, tokenizer.eos_token)
        self._shapes: dict[int, list[tuple[int, Span, Span]]] = {}
        self._key_is_used: dict[tuple[str, str], bool] = {}
        # A template that refuses so short a conversation must not keep plain text from training.
        with contextlib.suppress(LeftOut):
            turns = [Message(role, "x", n) for n, role in enumerate(("user", "assistant") * 2, 1)]
            self.tokens.learn_from(best_draft(self._renderer, Conversation(turns)))

    def render_prompt(self, text: str, options: dict[str, Any]) -> str:
        question = Conversation([Message("user", text, 1)], options=options)
        form = best_draft(self._renderer, question).form
        return self._renderer.render(*template_input(question, form, untagged), options, prompt=True)[0]

    def render(
        self, conversation: Conversation, accept_loss: bool, remarks: Remarks
    ) -> tuple[str, list[Span]]:
        """The conversation as text, and the spans of it that are learned."""
        draft = best_draft(self._renderer, self._without_end_tokens(conversation))
        messages, text = conversation.messages, draft.text
        learned = {index for index, message in enumerate(messages) if message.learned}
        if draft.losses and not accept_loss:
            part = max(draft.losses, key=lambda loss: loss.message).describe(conversation)
            raise LeftOut(f'the chat template leaves out {part}. {OTHER_TEMPLATE} or to "accept" the loss')
        if draft.losses:
            remarks.notes.add("accepted")
            learned -= _vanished(draft)
        for index in draft.earlier_reasoning:
            remarks.notes.add("earlier_reasoning" if index in learned else "context_reasoning")
        if draft.omits_names:
            remarks.notes.add("no_call_name")
        self._note_unused(draft, remarks)
        if draft.marks is None:
            turns = self._turns(draft)
            if turns and turns[-1].message == len(messages) - 1:
                text, turns[-1] = self._ended(text, turns[-1])
            spans = [(turn.start, turn.stop) for turn in turns if turn.message in learned]
            _check_untagged(draft, spans)
        else:
            spans = self._marked_spans(draft, learned)
            if _marks_differ(draft, spans, learned):
                remarks.notes.add("marks_differ")
        if not self._all_end(text, spans, draft):
            remarks.notes.add("no_end_token")
        return text, spans

    def _without_end_tokens(self, conversation: Conversation) -> Conversation:
        """Remove an end token that an answer spells itself, since its turn gets one anyway."""
        ends, messages = self.tokens.ends, list(conversation.messages)
        for index, message in enumerate(conversation.messages):
            while message.role == "assistant" and (content := messages[index].content.rstrip()).endswith(
                ends
            ):
                end = next(end for end in ends if content.endswith(end))
                messages[index] = replace(message, content=content.removesuffix(end))
        return Conversation(messages, conversation.tools, conversation.options)

    def _turns(self, draft: Draft) -> list[Turn]:
        """The assistant's turns. Rows that differ only inside their parts have them in the same places."""
        starts, stops = [place.start for place in draft.places], [0, *(place.stop for place in draft.places)]
        between = tuple(draft.text[stop:start] for stop, start in itertools.zip_longest(stops, starts))
        owners = tuple((place.part, draft.part_at(place)[:3]) for place in draft.places)
        shape = hash((between, owners, len(draft.messages), repr(draft.conversation.options)))

        def relative(at: int) -> Span:
            gap = bisect.bisect_right(stops, at) - 1
            return gap, at - stops[gap]

        if shape not in self._shapes:
            if len(self._shapes) >= REMEMBERED_SHAPES:
                self._shapes.clear()
            turns = TurnFinder(draft, self.tokens).turns()
            self._shapes[shape] = [
                (turn.message, relative(turn.start), relative(turn.stop)) for turn in turns
            ]
        return [
            Turn(message, stops[start[0]] + start[1], stops[stop[0]] + stop[1])
            for message, start, stop in self._shapes[shape]
        ]

    def _ended(self, text: str, last: Turn) -> tuple[str, Turn]:
        """Add the end token where the template has none after the last turn: the model must learn to stop."""
        if self.tokens.end_of_turn and self.tokens.is_before(text, last.stop):
            return text, last
        eos = self.tokens.eos or ""
        if eos not in text[max(last.stop - len(eos), last.start) :]:
            text += eos
        return text, last._replace(stop=text.rindex(eos) + len(eos))

    def _marked_spans(self, draft: Draft, learned: set[int]) -> list[Span]:
        """The template's marks, without those of the messages that are not learned."""
        marks = [(start, stop) for start, stop in draft.marks or () if start < stop]
        if len(learned) == sum(message["role"] == "assistant" for message in draft.messages):
            return marks
        turns = self._turns(draft)
        others = [place.stop for place in draft.places if not draft.part_at(place).is_generated]
        # A turn's marks begin after the other role's text, or else with the first mark after the last turn.
        cuts = [0]
        for previous, turn in itertools.pairwise(turns):
            between = [stop for stop in others if previous.stop <= stop <= turn.start]
            begins = [start for start, _ in marks if previous.stop <= start <= turn.start]
            cuts.append(max(between, default=min(begins, default=turn.start)))
        return [
            (max(start, first), min(stop, last))
            for turn, (first, last) in zip(turns, itertools.pairwise([*cuts, len(draft.text)]), strict=True)
            if turn.message in learned
            for start, stop in marks
            if start < last and stop > first
        ]

    def _all_end(self, text: str, spans: list[Span], draft: Draft) -> bool:
        """Whether a special token is the last thing that is learned before each text of another role."""
        stops = sorted(stop for _, stop in spans)
        others = [place.start for place in draft.places if not draft.part_at(place).is_generated]
        counts = {bisect.bisect_right(stops, start) for start in (*others, len(text))}
        return all(self.tokens.is_before(text, stops[count - 1]) for count in counts if count)

    def _note_unused(self, draft: Draft, remarks: Remarks) -> None:
        """Record the options and keys that have no effect. A key is tried on the first row that has it."""
        options, messages = draft.conversation.options, draft.conversation.messages
        remarks.unused.update(f"chat_template_kwargs.{key}" for key in options if key not in self.words)
        for role, key in {(message.role, key) for message in messages for key in message.extra}:
            if role == "tool" and key in ("name", "tool_call_id"):  # They pair a result with its call.
                continue
            if (role, key) not in self._key_is_used:
                without = [
                    {name: value for name, value in message.items() if (message["role"], name) != (role, key)}
                    for message in draft.messages
                ]
                other = draft.render(without)
                self._key_is_used[role, key] = other is None or other.text != draft.text
            if not self._key_is_used[role, key]:
                remarks.unused.add(f"messages.{key}")


def _vanished(draft: Draft) -> set[int]:
    """The messages of which nothing reached the text. Learning one would teach an empty answer."""
    return {loss.message for loss in draft.losses} - {draft.part_at(place).message for place in draft.places}


def _marks_differ(draft: Draft, spans: list[Span], learned: set[int]) -> bool:
    """Whether marks miss a part that the assistant generates, or take in another role's."""
    spans = sorted(spans)
    # Only a part's first place counts, since a result's header may repeat the name of its call.
    for place in {place.part: place for place in reversed(draft.places)}.values():
        part, before = draft.part_at(place), bisect.bisect_left(spans, (place.stop, 0))
        is_marked = before > 0 and spans[before - 1][1] > place.start
        if part.text and is_marked != (part.is_generated and part.message in learned):
            return True
    return False


def _check_untagged(draft: Draft, spans: list[Span]) -> None:
    """Refuse a row in which another role's text, which could not be followed, would be learned."""
    for part in (draft.tagger.parts[index] for index in draft.tagger.untagged):
        if part.text and not part.is_generated:
            inside = sum(draft.text.count(part.text, start, stop) for start, stop in spans)
            if inside and inside == draft.text.count(part.text):
                raise LeftOut(
                    "the assistant's text cannot be told from the rest in what the chat template writes. Put "
                    '{% generation %} marks into the template, or set data.left_out to "drop" such rows'
                )
