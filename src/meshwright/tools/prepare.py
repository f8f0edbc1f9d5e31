"""What `meshwright prepare` prints: the counts of each set, and one example as the model will see it."""

import itertools

import numpy as np

from meshwright.data.corpus.corpus import Corpus, Sequences
from meshwright.data.corpus.store import Store
from meshwright.data.progress import printable
from meshwright.data.read.rows import IGNORE
from meshwright.data.tokenizers.base import Tokenizer
from meshwright.errors import InputError

EXAMPLE_RUN_TOKENS = 200
EXAMPLE_RUNS = 12
_HEADER = ("set", "weight", "rows", "tokens", "supervised", "sequences", "filled", "truncated", "dropped")


def report_corpus(corpus: Corpus, tokenizer: Tokenizer | None, row: int | None = None) -> None:
    """With `row`, that row of each source is shown whole in place of the example."""
    sets = [(f"train {s.name}", f"{w:.1%}", s) for s, w in zip(corpus.train, corpus.weights, strict=True)]
    sets += [(f"eval {s.name}", "", s) for s in corpus.eval.values()]
    if not sets:
        print("The job names no data.")
        return
    table = [_HEADER, *((printable(name), weight, *_counts(s)) for name, weight, s in sets)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")
    for store in corpus.stores:
        lines = store.remarks.note_lines()
        if store.remarks.unused:
            lines.append(f"Not used: {', '.join(store.remarks.unused)}.")
        if lines:
            print(printable("\n  ".join([f"\n{store.name}:", *lines])))
    if row is not None:
        _show_row(corpus, row, tokenizer)
        return
    name, _, sequences = sets[0]
    print(printable(f"\nAn example from {name}, with its supervised part in [[ ]]:\n"))
    print(printable(_example(sequences, tokenizer)))


def _counts(sequences: Sequences) -> tuple[str, ...]:
    stats = sequences.stats
    return (
        f"{stats.documents:,}",
        f"{stats.tokens:,}",
        f"{stats.supervised_tokens / stats.tokens:.1%}",
        f"{len(sequences):,}",
        f"{stats.tokens / (len(sequences) * sequences.seq_len):.1%}",
        f"{stats.truncated:,}",
        f"{stats.dropped:,}",
    )


def _example(sequences: Sequences, tokenizer: Tokenizer | None) -> str:
    """The first document of the first sequence, in runs of tokens that are or are not learned."""
    sequence = sequences[0]
    starts = np.flatnonzero(sequence["position_ids"] == 0)
    length = starts[1] if len(starts) > 1 else int(sequence["attention_mask"].sum())
    learned = [False, *(sequence["targets"][: length - 1] != IGNORE)]
    return _marked_text(sequence["input_ids"][:length].tolist(), learned, tokenizer, short=True)


def _show_row(corpus: Corpus, number: int, tokenizer: Tokenizer | None) -> None:
    if number > (most := max(store.rows for store in corpus.stores)):
        raise InputError(f"--row {number} is past the last row, which is {most}.")
    for store in (store for store in corpus.stores if number <= store.rows):
        ids, learned = _stored_row(store, number - 1)
        title = f"Row {number:,} of {store.name} ({store.origin(number - 1)}) has {len(ids):,} tokens"
        print(printable(f"\n{title}, with its supervised part in [[ ]]:\n"))
        print(printable(_marked_text(ids, learned, tokenizer, short=False)))


def _stored_row(store: Store, index: int) -> tuple[list[int], list[bool]]:
    """A row's ids, and whether each is learned. Nothing predicts the first."""
    ids = store.tokens(*store.token_starts[index : index + 2].tolist())
    labels = store.labels[slice(*store.label_starts[index : index + 2])]
    return ids.tolist(), [False, *((labels if len(labels) else ids.astype(int))[1:] != IGNORE)]


def _marked_text(tokens: list[int], learned: list[bool], tokenizer: Tokenizer | None, short: bool) -> str:
    runs = itertools.groupby(zip(tokens, learned, strict=True), key=lambda pair: pair[1])
    decode = tokenizer.decode if tokenizer else lambda ids: "".join(f" {i} " for i in ids)
    parts = []
    for supervised, run in itertools.islice(runs, EXAMPLE_RUNS if short else None):
        ids, half = [token for token, _ in run], EXAMPLE_RUN_TOKENS // 2
        is_cut = short and len(ids) > 2 * half
        text = f"{decode(ids[:half])} ... {decode(ids[-half:])}" if is_cut else decode(ids)
        parts.append(f"[[{text}]]" if supervised else text)
    return "".join(parts) + (" ..." if next(runs, None) else "")
