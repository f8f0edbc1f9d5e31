"""Turning a file's rows into tokens and labels, in batches of bounded size."""

import io
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from meshwright.config.data import DataSource, Format
from meshwright.data.read.find import format_of
from meshwright.data.read.formats import read_rows
from meshwright.data.read.rows import IGNORE, Conversation, Ids, parse_row
from meshwright.data.read.text import text_blocks
from meshwright.data.tokenizers.base import Span, Tokenizer
from meshwright.errors import InputError

PIECE_CHARACTERS = 1 << 16
_CONTEXT_CHARACTERS = 64
# Places that tokenizers do not merge across, best first: before a word's space, and after a line.
_CUTS = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\S\n(?=\w)", re.DOTALL))
_NEEDS_TOKENIZER = 'text needs a tokenizer; set data.tokenizer to "bytes", a Hub id or a folder'


@dataclass(slots=True)
class Piece:
    """A row, or a part of a long document, that is tokenized as one text."""

    line: int
    text: str = ""
    spans: list[Span] | None = None
    """The ranges of characters to learn, or None if the whole text is learned."""
    context: str = ""
    """The end of the previous piece, so that this one is tokenized as it would be in the whole."""
    opens: bool = True
    closes: bool = True
    complete: bool = False
    """Whether the piece has all its special tokens already."""
    ids: np.ndarray | None = None
    labels: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.text) if self.ids is None else len(self.ids)


def place(path: str | Path, format: Format, line: int) -> str:
    """A row's file and line, as an error message names them."""
    return f"{path}, {'line' if format in ('text', 'json', 'jsonl', 'csv', 'tsv') else 'row'} {line}"


def read_pieces(
    file: io.BufferedReader, source: DataSource, tokenizer: Tokenizer | None, chat: bool
) -> Iterator[Piece]:
    format = format_of(Path(file.name), source)
    try:
        if format == "text":
            if tokenizer is None:
                raise InputError(f"{file.name}: {_NEEDS_TOKENIZER}.")
            yield from _cut(text_blocks(file), line=1)
            return
        for line, row in read_rows(file, format, source.columns):
            try:
                yield from _row_pieces(parse_row(row, source.columns), line, tokenizer, chat)
            except InputError as error:
                raise InputError(f"{place(file.name, format, line)}: {error}.") from None
            except UnicodeEncodeError as error:
                half = f"{error.object[error.start]!a} is half of a character"
                raise InputError(
                    f"{place(file.name, format, line)}: {half}; the text was cut inside it."
                ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {file.name}: {error}") from None


def _row_pieces(
    row: str | Ids | Conversation, line: int, tokenizer: Tokenizer | None, chat: bool
) -> Iterable[Piece]:
    if isinstance(row, Ids):
        return [Piece(line, ids=row.ids, labels=row.labels, complete=True)]
    if tokenizer is None:
        raise InputError(_NEEDS_TOKENIZER)
    if isinstance(row, str):
        row.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
        return _cut([row], line)
    if row.exchange and not row.messages[-1]["content"].strip():
        return [Piece(line)]  # Nothing to learn: counted as an empty row.
    if row.exchange and not (chat and tokenizer.has_chat_template):
        prompt = "\n\n".join(message["content"] for message in row.messages[:-1])
        text = prompt + row.messages[-1]["content"]
        piece = Piece(line, text, [(len(prompt), len(text))])
    else:
        piece = Piece(line, *tokenizer.render_chat(row.messages, row.tools), complete=True)
    piece.text.encode()
    return [piece]


def _cut(blocks: Iterable[str], line: int) -> Iterator[Piece]:
    """Cut one document into pieces that are small enough to tokenize in parallel."""
    text, context = "", ""
    for block in blocks:
        text, at = text + block, 0
        while len(text) - at > PIECE_CHARACTERS:
            stop = at + PIECE_CHARACTERS
            found = (cut.match(text, at + PIECE_CHARACTERS // 2, stop) for cut in _CUTS)
            stop = next((match.end() for match in found if match), stop)
            yield Piece(line, text[at:stop], context=context, opens=not context, closes=False)
            context, at = text[max(at, stop - _CONTEXT_CHARACTERS) : stop], stop
        text = text[at:]
    yield Piece(line, text, context=context, opens=not context)


def encode(pieces: list[Piece], tokenizer: Tokenizer | None) -> list[tuple[np.ndarray, np.ndarray | None]]:
    """The ids of each piece, and its labels, which are None if every token is learned."""
    texts = [piece for piece in pieces if piece.ids is None and piece.spans is None]
    marked = [piece for piece in pieces if piece.spans is not None]
    if tokenizer is not None:
        for piece, ids in zip(texts, tokenizer.encode([p.context + p.text for p in texts]), strict=True):
            piece.ids = _after_context(ids, piece, tokenizer) if piece.context else ids
        encoded = tokenizer.encode_marked([(piece.text, piece.spans or []) for piece in marked])
        for piece, (ids, learned) in zip(marked, encoded, strict=True):
            piece.ids, piece.labels = ids, np.where(learned, ids.astype(np.int32), IGNORE)
    return [_with_special_tokens(piece, tokenizer) for piece in pieces]


def _after_context(ids: np.ndarray, piece: Piece, tokenizer: Tokenizer) -> np.ndarray:
    (context,) = tokenizer.encode([piece.context])
    if np.array_equal(ids[: len(context)], context):
        return ids[len(context) :]
    return tokenizer.encode([piece.text])[0]


def _with_special_tokens(piece: Piece, tokenizer: Tokenizer | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Add the start and end tokens, unless the text spells them itself."""
    ids, labels = piece.ids, piece.labels
    assert ids is not None
    if tokenizer is None or piece.complete or (piece.opens and not len(ids)):
        return ids, labels
    start, end = tokenizer.start_id, tokenizer.eos_id
    before = [start] if piece.opens and start is not None and ids[0] != start else []
    after = [end] if piece.closes and end is not None and not (len(ids) and int(ids[-1]) == end) else []
    if labels is not None:
        labels = np.concatenate([[IGNORE] * len(before), labels, after], dtype=np.int32, casting="unsafe")
    return np.concatenate([before, ids, after], dtype=np.int32, casting="unsafe"), labels
