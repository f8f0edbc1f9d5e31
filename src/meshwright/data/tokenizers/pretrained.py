"""Hugging Face tokenizers. A batch is encoded on all cores by the `tokenizers` library."""

import copy
import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from meshwright.config.paths import expanded
from meshwright.data.conversation import Conversation
from meshwright.data.remarks import Remarks
from meshwright.data.tokenizers import files
from meshwright.data.tokenizers.base import NO_TEMPLATE, Span, Tokenizer
from meshwright.data.tokenizers.chat import ChatTemplate
from meshwright.errors import InputError

HUB_TIMEOUT_SEC = 10


class PretrainedTokenizer(Tokenizer):
    def __init__(self, source: Any, source_files: files.Files) -> None:
        self._source, self._files = source, source_files
        # A private copy: a saved tokenizer may carry settings that truncate or pad every text.
        self._backend = tokenizers.Tokenizer.from_str(source.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = bool(source.split_special_tokens)
        self.vocab_size = max(self._backend.get_vocab().values()) + 1
        self.bos_id, self.eos_id, self.pad_id = source.bos_token_id, source.eos_token_id, source.pad_token_id
        if all(self._backend.encode(text).ids[:1] == [self.bos_id] for text in ("", "a")):
            self.start_id = self.bos_id
        self.has_chat_template = bool(source.chat_template)
        self._template = ChatTemplate(source) if self.has_chat_template else None
        end_of_turn = self._template.tokens.end_of_turn if self._template else None
        ends = tuple(dict.fromkeys(token for token in (source.eos_token, end_of_turn) if token))
        self.stop_ids = tuple(source.convert_tokens_to_ids(list(ends)))
        self.end_of_turn_id = source.convert_tokens_to_ids(end_of_turn) if end_of_turn else None
        self.end_tokens = () if source.split_special_tokens else ends
        self.template_words = self._template.words if self._template else frozenset()
        settings = [source.chat_template, source.special_tokens_map, source.split_special_tokens]
        identity = self._backend.to_str() + json.dumps(settings, sort_keys=True, default=str)
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def encode_marked(self, texts: Sequence[tuple[str, list[Span]]]) -> list[tuple[np.ndarray, np.ndarray]]:
        encodings = self._backend.encode_batch([text for text, _ in texts], add_special_tokens=False)
        encoded = []
        for encoding, (_, spans) in zip(encodings, texts, strict=True):
            first, last = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            first = np.minimum(first, last - 1)  # Some tokenizers give a space the empty span after it.
            marked = np.zeros(len(first), bool)
            for start, stop in spans:
                marked |= (last > start) & (first < stop)
            encoded.append((np.array(encoding.ids, np.int32), marked))
        return encoded

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(i) for i in ids], skip_special_tokens=False)

    def save(self, folder: str | Path) -> None:
        files.write_files(Path(folder), self._files, self._source)

    def tokens(self) -> dict[int, str]:
        return {id: token for token, id in self._backend.get_vocab().items()}

    def with_tokens(self, tokens: Sequence[str], eos: str | None) -> Tokenizer:
        missing = [
            t
            for t in dict.fromkeys([*tokens, *filter(None, [eos])])
            if t not in self._source.get_added_vocab()
        ]
        if not missing and eos in (None, self._source.eos_token):
            return self
        source = copy.deepcopy(self._source)
        source.split_special_tokens = False  # Or no text could spell them.
        source.add_tokens([tokenizers.AddedToken(t, special=True, normalized=False) for t in missing], True)
        if eos is not None:
            source.eos_token = eos
        added = [
            entry
            for entry in json.loads(source.backend_tokenizer.to_str())["added_tokens"]
            if entry["content"] in missing
        ]
        return PretrainedTokenizer(source, files.with_tokens(self._files, added, eos))

    def with_distinct_padding(self) -> Tokenizer:
        if self.pad_id is not None and self.pad_id not in self.stop_ids:
            return self
        tokens, added = self.tokens(), self._source.added_tokens_decoder
        template = str(self._source.chat_template)
        spare = [id for id in sorted(added) if added[id].special and tokens[id] not in template]
        # Failing a special token, the longest is the least likely to be spelt in a text.
        longest = max(tokens.keys() - self.stop_ids, key=lambda id: (len(tokens[id]), id))
        changed = copy.copy(self)
        changed.pad_id = next((id for id in spare if id not in (*self.stop_ids, self.bos_id)), longest)
        changed._files = files.with_special(self._files, "pad_token", tokens[changed.pad_id])
        return changed

    def render_chat(
        self, conversation: Conversation, accept_loss: bool, remarks: Remarks
    ) -> tuple[str, list[Span]]:
        if self._template is None:
            raise InputError(NO_TEMPLATE)
        return self._template.render(conversation, accept_loss, remarks)

    def render_prompt(self, text: str, options: dict[str, Any] | None = None) -> str:
        if self._template is None:
            raise InputError(NO_TEMPLATE)
        return self._template.render_prompt(text, options or {})

    def _with_template(self, template: str) -> Tokenizer:
        if template == self._source.chat_template:
            return self
        source = copy.copy(self._source)
        source.chat_template = template
        return PretrainedTokenizer(source, files.with_template(self._files, template))


def load_pretrained(name: str, revision: str | None) -> PretrainedTokenizer:
    try:
        folder = expanded(name)
        source = AutoTokenizer.from_pretrained(
            str(folder) if folder.is_dir() else name,
            revision=revision,
            local_files_only=folder.is_dir() or not _hub_answers(name, revision),
            trust_remote_code=False,
        )
    except Exception as error:  # The `tokenizers` library raises plain `Exception` for a damaged file.
        reason = str(error).strip().replace("\n", " ")[:400]
        raise InputError(
            f"Cannot load the tokenizer {name!r} (give bytes, a folder or a Hub id): {reason}"
        ) from None
    if not hasattr(source, "backend_tokenizer"):
        raise InputError(f"The tokenizer {name!r} has no tokenizer.json, and cannot be converted to one.")
    # From a model's config alone, Transformers builds a tokenizer that knows only its special tokens.
    if len(source) <= len(source.added_tokens_decoder) + 1:
        raise InputError(f"{name} holds no tokenizer files; set data.tokenizer.")
    if not folder.is_dir():
        folder = _downloaded_folder(name, revision, source)
    return PretrainedTokenizer(source, files.read_files(folder, source))


def _downloaded_folder(name: str, revision: str | None, source: Any) -> Path:
    """The folder of the Hub's cache into which Transformers has put the tokenizer's files."""
    names = (files.CONFIG, "tokenizer.json", *source.vocab_files_names.values())
    paths = (huggingface_hub.try_to_load_from_cache(name, file, revision=revision) for file in names)
    return Path(next(path for path in paths if isinstance(path, str))).parent


def _hub_answers(name: str, revision: str | None) -> bool:
    """Whether the Hub answers. Without this check, the library retries each file for many seconds."""
    url = huggingface_hub.hf_hub_url(name, "tokenizer_config.json", revision=revision)
    try:
        huggingface_hub.get_hf_file_metadata(url, timeout=HUB_TIMEOUT_SEC)
    except huggingface_hub.errors.HfHubHTTPError as error:
        return error.response.status_code < 500
    except Exception:  # Offline mode, or any failure of the HTTP library.
        return False
    return True


def byte_tokenizer(end: str, literal: bool) -> PretrainedTokenizer:
    """The byte tokenizer in Transformers' terms. If `literal`, the end token's name in a text is bytes."""
    # Byte-level BPE spells printable bytes as themselves, and the others from U+0100 upwards.
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    source = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end, split_special_tokens=literal)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end, "split_special_tokens": literal}
    return PretrainedTokenizer(source, {files.CONFIG: json.dumps(config, indent=2).encode()})
