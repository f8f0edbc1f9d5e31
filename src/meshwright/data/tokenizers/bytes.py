"""The byte tokenizer, which needs no library until it is saved or given a chat template."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from meshwright.data.tokenizers.base import Span, Tokenizer


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes as ids 0 to 255, and 256 to end a document."""

    END = "<|endoftext|>"
    vocab_size = 257
    eos_id = 256
    stop_ids = (256,)
    fingerprint = "bytes"

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def encode_marked(self, texts: Sequence[tuple[str, list[Span]]]) -> list[tuple[np.ndarray, np.ndarray]]:
        encoded = []
        for text, spans in texts:
            ids = np.frombuffer(text.encode(), np.uint8)
            marked = np.zeros(len(ids), bool)
            for start, stop in spans:
                marked[len(text[:start].encode()) : len(text[:stop].encode())] = True
            encoded.append((ids, marked))
        return encoded

    def decode(self, ids: Iterable[int]) -> str:
        # A model's vocabulary may be larger than the tokenizer's; its extra ids have no text.
        parts = (self.END.encode() if i == 256 else bytes([i]) for i in map(int, ids) if 0 <= i <= 256)
        return b"".join(parts).decode(errors="replace")

    def save(self, folder: str | Path) -> None:
        self._in_transformers().save(folder)

    def tokens(self) -> dict[int, str]:
        return self._in_transformers().tokens()

    def with_tokens(self, tokens: Sequence[str], eos: str | None) -> Tokenizer:
        return self._in_transformers(literal=False).with_tokens(tokens, eos)

    def with_distinct_padding(self) -> Tokenizer:
        return self._in_transformers().with_distinct_padding()

    def _with_template(self, template: str) -> Tokenizer:
        return self._in_transformers(literal=False)._with_template(template)

    def _in_transformers(self, literal: bool = True) -> Tokenizer:
        from meshwright.data.tokenizers.pretrained import byte_tokenizer

        return byte_tokenizer(self.END, literal)
