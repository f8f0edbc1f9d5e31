"""What `meshwright prepare` prints: the counts of each set, and one example as the model will see it."""

import itertools

import numpy as np

from meshwright.data.corpus.answers import Answer, answer_of, stored_answers
from meshwright.data.corpus.corpus import Corpus, Samples
from meshwright.data.corpus.sequences import Arrays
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
    for name, _, samples in sets:
        if samples.stats.equal:
            cause = "the two answers are equal, or become equal when cut"
            print(printable(f"\n{name}: {samples.stats.equal:,} of the rows are dropped because {cause}."))
    if row is not None:
        _show_row(corpus, row, tokenizer)
        return
    name, _, sequences = sets[0]
    print(printable(f"\nAn example from {name}, with its supervised part in [[ ]]:\n"))
    sample = sequences[0]
    if corpus.kind == "documents":
        texts = [_first_document(sample)]
    elif corpus.kind == "pairs":
        rows = ("input_ids", "attention_mask", "targets")
        texts = [answer_of({key: sample[key][side] for key in rows}) for side in range(2)]
    else:
        texts = [answer_of(sample)]
    _print_texts(texts, _titles(corpus, sample.get("label")), tokenizer, short=True)


def _counts(sequences: Samples) -> tuple[str, ...]:
    stats = sequences.stats
    return (
        f"{stats.documents:,}",
        f"{stats.tokens:,}",
        f"{stats.supervised_tokens / stats.tokens:.1%}",
        f"{len(sequences):,}",
        f"{stats.tokens / (len(sequences) * sequences.sequences_per_sample * sequences.seq_len):.1%}",
        f"{stats.truncated:,}",
        f"{stats.dropped:,}",
    )


def _first_document(sequence: Arrays) -> Answer:
    starts = np.flatnonzero(sequence["position_ids"] == 0)
    length = starts[1] if len(starts) > 1 else len(sequence["input_ids"])
    return answer_of({key: values[:length] for key, values in sequence.items()})


def _show_row(corpus: Corpus, number: int, tokenizer: Tokenizer | None) -> None:
    if number > (most := max(store.rows for store in corpus.stores)):
        raise InputError(f"--row {number} is past the last row, which is {most}.")
    for store in (store for store in corpus.stores if number <= store.rows):
        row = number - 1
        texts = [_stored_row(store, row)] if corpus.kind == "documents" else stored_answers(store, row)
        sizes = " and ".join(f"{len(text.ids):,}" for text in texts)
        title = f"Row {number:,} of {store.name} ({store.origin(row)}) has {sizes} tokens"
        print(printable(f"\n{title}, with its supervised part in [[ ]]:\n"))
        _print_texts(texts, _titles(corpus, store.values[row : row + 1].any()), tokenizer, short=False)


def _stored_row(store: Store, index: int) -> Answer:
    ids = store.tokens(*store.token_starts[index : index + 2].tolist())
    labels = store.labels[slice(*store.label_starts[index : index + 2])]
    return Answer(ids, np.append(False, (labels if len(labels) else ids.astype(int))[1:] != IGNORE))


def _titles(corpus: Corpus, label: object) -> list[str]:
    labelled = [f"Label: {'true' if label else 'false'}\n"]
    return {"documents": [""], "pairs": ["Chosen:\n", "\nRejected:\n"], "labelled": labelled}[corpus.kind]


def _print_texts(texts: list[Answer], titles: list[str], tokenizer: Tokenizer | None, short: bool) -> None:
    for title, (ids, learned) in zip(titles, texts, strict=True):
        print(printable(title + _marked_text(ids.tolist(), learned.tolist(), tokenizer, short)))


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
