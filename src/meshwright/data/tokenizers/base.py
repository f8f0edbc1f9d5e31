"""The interface that every tokenizer implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from json import detect_encoding
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.config.paths import expanded
from meshwright.data.conversation import Conversation
from meshwright.data.remarks import Remarks
from meshwright.errors import InputError

Span = tuple[int, int]

MAX_TEMPLATE_BYTES = 1 << 20
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% if tools %}{{ 'tools:\\n' + tools | map('tojson') | join('\\n') + '\\n\\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role + ':\\n' }}"
    "{{ '<think>' + message.reasoning_content + '</think>' if message.reasoning_content else '' }}"
    "{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt else '' }}"
)
NO_TEMPLATE = (
    "a conversation needs a chat template, and the tokenizer has none; "
    'set data.chat_template to a Jinja file or to "plain", or use an instruction-tuned tokenizer'
)


class Tokenizer(ABC):
    """Text to ids and back. No method adds a token unless it says so."""

    vocab_size: int
    bos_id: int | None = None
    eos_id: int | None = None
    pad_id: int | None = None
    stop_ids: tuple[int, ...] = ()
    """The ids that end generation."""
    end_of_turn_id: int | None = None
    """The id with which the chat template ends an answer."""
    end_tokens: tuple[str, ...] = ()
    """How a text spells those ids, if it can."""
    has_chat_template: bool = False
    template_words: frozenset[str] = frozenset()
    """Every name in the chat template. An option of another name has no effect."""
    start_id: int | None = None
    """The id that every plain document begins with, if this tokenizer adds one."""
    fingerprint: str
    """A hash of everything that decides a row's ids."""

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of each text."""

    @abstractmethod
    def encode_marked(self, texts: Sequence[tuple[str, list[Span]]]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The ids of each text, and for each id whether it overlaps one of that text's character spans."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of the ids, special tokens included."""

    @abstractmethod
    def save(self, folder: str | Path) -> None:
        """Write files that `transformers.AutoTokenizer` and `load_tokenizer` read."""

    @abstractmethod
    def tokens(self) -> dict[int, str]:
        """Each id's token, as `tokenizer.json` spells it."""

    def ids_of(self, tokens: Sequence[str]) -> list[int]:
        ids = {token: id for id, token in self.tokens().items()} if tokens else {}
        return [ids[token] for token in tokens]

    @abstractmethod
    def with_tokens(self, tokens: Sequence[str], eos: str | None) -> "Tokenizer":
        """This tokenizer with these special tokens, and with `eos` as its end token."""

    @abstractmethod
    def with_distinct_padding(self) -> "Tokenizer":
        """This tokenizer with a padding token that ends no text, since a classifier reads before that one."""

    @abstractmethod
    def _with_template(self, template: str) -> "Tokenizer": ...

    def with_chat_template(self, name: str | None) -> "Tokenizer":
        """This tokenizer with the template that `data.chat_template` names; itself for None."""
        if name is None:
            return self
        return self._with_template(PLAIN_TEMPLATE if name == "plain" else _read_template(name))

    def render_chat(
        self, conversation: Conversation, accept_loss: bool, remarks: Remarks
    ) -> tuple[str, list[Span]]:
        """A conversation as text, and the spans of it that are learned.

        Raises `LeftOut` if the template fails, or leaves out a part and `accept_loss` is false.
        """
        raise InputError(NO_TEMPLATE)

    def render_prompt(self, text: str, options: dict[str, Any] | None = None) -> str:
        """A user's turn as text, up to where the assistant's answer begins."""
        raise InputError(NO_TEMPLATE)

    def encode_prompt(
        self, text: str, chat: bool = False, options: dict[str, Any] | None = None
    ) -> list[int]:
        """The ids that training would begin this document with, or this exchange if `chat`."""
        ids = self.encode([self.render_prompt(text, options) if chat else text])[0].tolist()
        if not chat and self.start_id is not None and ids[:1] != [self.start_id]:
            ids.insert(0, self.start_id)
        return ids


def _read_template(name: str) -> str:
    try:
        with expanded(name).open("rb") as file:
            raw = file.read(MAX_TEMPLATE_BYTES + 1)
        if len(raw) > MAX_TEMPLATE_BYTES:
            raise InputError(f"data.chat_template={name!r} is larger than {MAX_TEMPLATE_BYTES:,} bytes.")
        return raw.decode(detect_encoding(raw)).replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        raise InputError(f'data.chat_template must be "plain" or a Jinja file: {error}') from None
