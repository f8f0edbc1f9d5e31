"""Finding a tokenizer by its name."""

from meshwright.data.tokenizers.base import Tokenizer
from meshwright.data.tokenizers.bytes import ByteTokenizer


def load_tokenizer(name: str, revision: str | None = None) -> Tokenizer:
    """The tokenizer called `bytes`, or one from a folder or the Hub. Its code is never run."""
    if name == "bytes":
        return ByteTokenizer()
    from meshwright.data.tokenizers.pretrained import load_pretrained

    return load_pretrained(name, revision)
