"""Turning a file's rows into tokens and labels, in batches of bounded size."""

import io
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from meshwright.config.data import DataConfig, DataSource, Format
from meshwright.config.task import RowKind
from meshwright.data.conversation import Conversation
from meshwright.data.read.answers import Rated, parse_rated
from meshwright.data.read.find import format_of
from meshwright.data.read.formats import read_rows
from meshwright.data.read.rows import IGNORE, Ids, parse_row
from meshwright.data.read.text import text_blocks
from meshwright.data.remarks import Remarks
from meshwright.data.tokenizers.base import Span, Tokenizer
from meshwright.data.tokenizers.losses import LeftOut
from meshwright.errors import InputError

PIECE_CHARACTERS = 1 << 16
WHOLE_ROW_CHARACTERS = 1 << 20
"""A row with labels is tokenized in pieces if it is longer than this."""
_CONTEXT_CHARACTERS = 64
# Places that tokenizers do not merge across, best first: before a word's space, and after a line.
_CUTS = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\S\n(?=\w)", re.DOTALL))
# Failing those, a conversation is cut far from any bracket, and so outside the template's special tokens.
_ROW_CUTS = (*_CUTS, re.compile(r".*[^<>\[\]]{64}", re.DOTALL))
_NEEDS_TOKENIZER = 'text needs a tokenizer; set data.tokenizer to "bytes", a Hub id or a folder'


@dataclass(slots=True)
class Piece:
    """A row, or a part of a long one, that is tokenized as one text."""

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
    is_ended: bool = False
    """Whether the text spells its own end token, perhaps with a line break after it."""
    ids: np.ndarray | None = None
    labels: np.ndarray | None = None
    remarks: Remarks | None = None
    """The row's remarks, which its first piece carries."""
    value: float | None = None
    """The `Rated.value` of the row that this piece is of."""

    def __len__(self) -> int:
        return len(self.text) if self.ids is None else len(self.ids)


def place(path: str | Path, format: Format, line: int) -> str:
    """A row's file and line, as an error message names them."""
    return f"{path}, {'line' if format in ('text', 'json', 'jsonl', 'csv', 'tsv') else 'row'} {line}"


def read_pieces(
    file: io.BufferedReader,
    source: DataSource,
    tokenizer: Tokenizer | None,
    config: DataConfig,
    kind: RowKind,
) -> Iterator[Piece]:
    format = format_of(Path(file.name), source)
    try:
        if format == "text":
            if tokenizer is None:
                raise InputError(f"{file.name}: {_NEEDS_TOKENIZER}.")
            yield from _document(text_blocks(file), 1, tokenizer)
            return
        for line, row in read_rows(file, format, source.columns):
            try:
                remarks = Remarks()
                if kind == "documents":
                    parsed = parse_row(row, source.columns, remarks)
                    pieces = _row_pieces(parsed, line, tokenizer, config, remarks)
                else:
                    rated = parse_rated(row, source.columns, kind, remarks)
                    pieces = _rated_pieces(rated, line, tokenizer, config, remarks)
                for piece in pieces:
                    piece.remarks = remarks.take()
                    yield piece
            except RecursionError:
                raise InputError(f"{place(file.name, format, line)}: the row is nested too deeply.") from None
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
    row: str | Ids | Conversation | None,
    line: int,
    tokenizer: Tokenizer | None,
    config: DataConfig,
    remarks: Remarks,
) -> Iterator[Piece]:
    """At least one piece. A piece without tokens counts as a dropped row."""
    if row is None:
        yield Piece(line, ids=np.empty(0, np.int32))
    elif isinstance(row, Ids):
        yield Piece(line, ids=row.ids, labels=row.labels, complete=True)
    elif tokenizer is None:
        raise InputError(_NEEDS_TOKENIZER)
    elif isinstance(row, str):
        yield from _document([row], line, tokenizer)
    elif row.exchange and not row.messages[-1].content.strip():
        yield Piece(line)
    elif row.exchange and not (config.chat and tokenizer.has_chat_template):
        remarks.unused.update(f"chat_template_kwargs.{key}" for key in row.options)
        prompt = "\n\n".join(message.content for message in row.messages[:-1])
        text = prompt + row.messages[-1].content
        spans = [(len(prompt), len(text))]
        yield from _cut_row(Piece(line, text, spans, is_ended=_is_ended(text, tokenizer)))
    else:
        row.options = config.chat_template_kwargs | row.options
        for conversation in row.to_learn(config.learn_turns):
            try:
                text, spans = tokenizer.render_chat(conversation, config.left_out == "accept", remarks)
            except LeftOut:
                if config.left_out != "drop":
                    raise
                remarks.notes.add("dropped")
                yield Piece(line)
            else:
                yield from _cut_row(Piece(line, text, spans, complete=True))


def _rated_pieces(
    row: Rated | None, line: int, tokenizer: Tokenizer | None, config: DataConfig, remarks: Remarks
) -> Iterator[Piece]:
    """The pieces of each answer in turn. If one answer is dropped, so is the row."""
    answers = [list(_row_pieces(a, line, tokenizer, config, remarks)) for a in (row.answers if row else ())]
    if row is None or not all(len(pieces[0]) for pieces in answers):
        yield Piece(line, ids=np.empty(0, np.int32))
    else:
        yield from (replace(piece, value=row.value) for pieces in answers for piece in pieces)


def _document(blocks: Iterable[str], line: int, tokenizer: Tokenizer) -> Iterator[Piece]:
    for piece in _cut(blocks, line, _CUTS):
        piece.is_ended = piece.closes and _is_ended(piece.context + piece.text, tokenizer)
        yield piece


def _is_ended(text: str, tokenizer: Tokenizer) -> bool:
    return text[-200:].rstrip().endswith(tokenizer.end_tokens)


def _cut_row(row: Piece) -> Iterator[Piece]:
    """Cut a very long row that has spans, since a tokenizer needs many bytes for each token of a text."""
    if len(row.text) <= WHOLE_ROW_CHARACTERS:
        row.text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
        yield row
        return
    at = 0
    for piece in _cut([row.text], row.line, _ROW_CUTS):
        spans = [(a - at, b - at) for a, b in row.spans or () if b > at and a < at + len(piece)]
        yield replace(piece, spans=spans, complete=row.complete, is_ended=row.is_ended)
        at += len(piece)


def _cut(blocks: Iterable[str], line: int, cuts: Iterable[re.Pattern[str]]) -> Iterator[Piece]:
    """Cut one text into pieces that are small enough to tokenize in parallel."""
    text, context = "", ""
    for block in blocks:
        block.encode()  # As in `_cut_row`.
        text, at = text + block, 0
        while len(text) - at > PIECE_CHARACTERS:
            stop = at + PIECE_CHARACTERS
            found = (cut.match(text, at + PIECE_CHARACTERS // 2, stop) for cut in cuts)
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
            skip = _context_length(ids, piece, tokenizer)
            piece.ids = tokenizer.encode([piece.text])[0] if skip is None else ids[skip:]
        encoded = tokenizer.encode_marked([_marked(piece, piece.context) for piece in marked])
        for piece, (ids, learned) in zip(marked, encoded, strict=True):
            if (skip := _context_length(ids, piece, tokenizer)) is None:
                ((ids, learned),) = tokenizer.encode_marked([_marked(piece, "")])
            piece.ids, piece.labels = ids[skip:], np.where(learned, ids.astype(np.int32), IGNORE)[skip:]
    return [_with_special_tokens(piece, tokenizer) for piece in pieces]


def _marked(piece: Piece, context: str) -> tuple[str, list[Span]]:
    """The piece's text after `context`, and its spans in that."""
    shift = len(context)
    return context + piece.text, [(max(start + shift, 0), stop + shift) for start, stop in piece.spans or ()]


def _context_length(ids: np.ndarray, piece: Piece, tokenizer: Tokenizer) -> int | None:
    """How many of the ids belong to the piece's context. None if a token joins it to the text."""
    if not piece.context:
        return 0
    (context,) = tokenizer.encode([piece.context])
    return len(context) if np.array_equal(ids[: len(context)], context) else None


def _with_special_tokens(piece: Piece, tokenizer: Tokenizer | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Add the start and end tokens, unless the text spells them itself."""
    ids, labels = piece.ids, piece.labels
    assert ids is not None
    if tokenizer is None or piece.complete or (piece.opens and not len(ids)):
        return ids, labels
    start, end = tokenizer.start_id, tokenizer.eos_id
    is_ended = piece.is_ended or (len(ids) and int(ids[-1]) == end)
    before = [start] if piece.opens and start is not None and ids[0] != start else []
    after = [end] if piece.closes and end is not None and not is_ended else []
    if labels is not None:
        labels = np.concatenate([[IGNORE] * len(before), labels, after], dtype=np.int32, casting="unsafe")
    return np.concatenate([before, ids, after], dtype=np.int32, casting="unsafe"), labels
