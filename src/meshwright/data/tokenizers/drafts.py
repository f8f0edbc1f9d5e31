"""Running a chat template on a conversation, in the form of input with which it loses nothing."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from meshwright.data.conversation import Conversation
from meshwright.data.tokenizers.base import Span
from meshwright.data.tokenizers.losses import OTHER_TEMPLATE, LeftOut, Loss, find_losses, lost_parts
from meshwright.data.tokenizers.parts import (
    Dicts,
    Form,
    Group,
    Part,
    Place,
    Rendering,
    Style,
    Tagger,
    is_misprinted,
    remove_tags,
    template_input,
    untagged,
)

_MARKS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


class Renderer:
    """Runs the chat template of a Transformers tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._variables = tokenizer, tokenizer.special_tokens_map
        templates = tokenizer.chat_template
        self.sources = list(templates.values()) if isinstance(templates, dict) else [templates]
        self._marked = {source for source in self.sources if _MARKS.search(source)}

    def render(
        self, messages: Dicts, tools: Dicts | None, options: dict[str, Any], prompt: bool = False
    ) -> tuple[str, list[Span] | None]:
        """The template's output, and its generation marks if it has any."""
        try:
            template = self._tokenizer.get_chat_template(None, tools)
            # `apply_chat_template` calls this too, but gives the marks only for tokens.
            texts, marks = render_jinja_template(
                conversations=[messages],
                tools=tools,
                chat_template=template,
                return_assistant_tokens_mask=template in self._marked,
                add_generation_prompt=prompt,
                **self._variables | options,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = str(error).rstrip(".! ")[:400]
            raise LeftOut(
                f"the chat template fails on this conversation: {reason}. {OTHER_TEMPLATE}"
            ) from None
        return texts[0], marks[0] if marks else None


@dataclass
class Draft:
    """A conversation as text, and where each of its parts went."""

    renderer: Renderer
    conversation: Conversation
    form: Form
    text: str
    marks: list[Span] | None
    tagger: Tagger = field(default_factory=lambda: Tagger({}))
    messages: Dicts = field(default_factory=list)
    tools: Dicts | None = None
    """The messages and tools that the template was given, with their tags."""
    places: list[Place] = field(default_factory=list)
    garbles_arguments: bool = False
    losses: list[Loss] = field(default_factory=list)
    earlier_reasoning: list[int] = field(default_factory=list)
    """The messages whose reasoning the template drops only because others follow them."""
    omits_names: bool = False
    """Whether the template writes calls as their arguments alone."""

    @property
    def faults(self) -> tuple[int, bool, bool]:
        """What another form might mend, the worst first."""
        return len(self.losses), self.omits_names, self.garbles_arguments

    def part_at(self, place: Place) -> Part:
        return self.tagger.parts[place.part]

    def render(self, messages: Dicts, prompt: bool = False) -> Rendering | None:
        """Render other tagged messages with the same tools and options. None if the template fails."""
        try:
            return remove_tags(
                self.renderer.render(messages, self.tools, self.conversation.options, prompt)[0]
            )
        except LeftOut:
            return None

    def follow_parts(self) -> None:
        """Find the places and the losses. A group of parts whose tags change the text gets fewer of them."""
        every = Tagger({})
        if not self._try_tags(every):
            styles: dict[Group, Style] = {}
            if not self._try_tags(Tagger(styles, "none")):
                raise LeftOut(f"the chat template gives another text each time. {OTHER_TEMPLATE}")
            for group in dict.fromkeys((part.role, part.kind) for part in every.parts):
                for style in ("whole", "inner"):
                    if self._try_tags(Tagger(styles | {group: style}, "none")):
                        styles = styles | {group: style}
                        break
        losses = find_losses(self.conversation, self.tagger, Rendering(self.text, self.places))
        for loss in losses:
            if loss.kind == "reasoning" and self._writes_when_last(loss):
                self.earlier_reasoning.append(loss.message)
            elif loss.kind == "call's name" and self._writes_only_arguments(loss.message, losses):
                self.omits_names = True
            else:
                self.losses.append(loss)

    def _try_tags(self, tagger: Tagger) -> bool:
        """Keep these tags, unless they change what the template writes."""
        messages, tools = template_input(self.conversation, self.form, tagger)
        try:
            output = self.renderer.render(messages, tools, self.conversation.options)[0]
        except LeftOut:
            return False
        if (self.form.content_parts or self.form.reasoning_part) and is_misprinted(output):
            raise LeftOut(f"the chat template does not take content in parts. {OTHER_TEMPLATE}")
        text, places = remove_tags(output)
        if text != self.text:
            return False
        self.tagger, self.messages, self.tools, self.places = tagger, messages, tools, places
        self.garbles_arguments = _garbles_arguments(messages, output)
        return True

    def _writes_only_arguments(self, message: int, losses: list[Loss]) -> bool:
        kinds = {part.kind for part in map(self.part_at, self.places) if part.message == message}
        return (
            kinds & {"call's name", "call's arguments"} == {"call's arguments"}
            and Loss(message, "call's arguments") not in losses
            and all(call["function"]["arguments"] for call in self.conversation.messages[message].calls)
        )

    def _writes_when_last(self, loss: Loss) -> bool:
        shorter = self.render(self.messages[: loss.message + 1])
        return shorter is not None and loss not in lost_parts(self.tagger, shorter)


def best_draft(renderer: Renderer, conversation: Conversation) -> Draft:
    """Render in the first form that loses nothing, or else in the one that loses least."""
    drafts: dict[str, Draft] = {}
    failures = []
    for form in _forms(conversation):
        try:
            text, marks = renderer.render(*template_input(conversation, form, untagged), conversation.options)
            if text in drafts:
                continue
            draft = Draft(renderer, conversation, form, text, marks)
            draft.follow_parts()
        except LeftOut as error:
            failures.append(error)
            continue
        if not any(draft.faults):
            return draft
        drafts[text] = draft
    if not drafts:
        raise failures[0]
    return min(drafts.values(), key=lambda draft: draft.faults)


def _forms(conversation: Conversation) -> Iterator[Form]:
    """The forms that could matter to this conversation, the usual one first."""
    yield Form()
    choices = ["content_parts"]
    if any(message.calls for message in conversation.messages):
        choices = ["string_arguments", "null_content", "numbered_ids", *choices]
    if any(message.reasoning for message in conversation.messages):
        choices.append("reasoning_part")
    for count in range(1, len(choices) + 1):
        for chosen in itertools.combinations(choices, count):
            yield Form(**dict.fromkeys(chosen, True))


def _garbles_arguments(messages: Dicts, output: str) -> bool:
    """Whether a template wrote a call's arguments as a Python dict, or as JSON inside a JSON string."""
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str):
            if arguments.startswith("{") and json.dumps(arguments, ensure_ascii=False) in output:
                return True
        elif arguments and repr(arguments) in output:
            return True
    return False
