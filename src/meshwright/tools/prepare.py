"""What `meshwright prepare` prints: the counts of each set, and one example as the model will see it."""

import itertools

import numpy as np

from meshwright.data.corpus.corpus import Corpus, Sequences
from meshwright.data.progress import printable
from meshwright.data.read.rows import IGNORE
from meshwright.data.tokenizers.base import Tokenizer

EXAMPLE_RUN_TOKENS = 200
EXAMPLE_RUNS = 12
_HEADER = ("set", "weight", "rows", "tokens", "supervised", "sequences", "filled", "truncated", "dropped")


def report_corpus(corpus: Corpus, tokenizer: Tokenizer | None) -> None:
    sets = [(f"train {s.name}", f"{w:.1%}", s) for s, w in zip(corpus.train, corpus.weights, strict=True)]
    sets += [(f"eval {s.name}", "", s) for s in corpus.eval.values()]
    if not sets:
        print("The job names no data.")
        return
    table = [_HEADER, *((printable(name), weight, *_counts(s)) for name, weight, s in sets)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")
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
    length = starts[1] if len(starts) > 1 else sequences.seq_len
    learned = [False, *(sequence["targets"][: length - 1] != IGNORE)]
    runs = itertools.groupby(
        zip(sequence["input_ids"].tolist(), learned, strict=False), key=lambda pair: pair[1]
    )
    decode = tokenizer.decode if tokenizer else lambda ids: "".join(f" {i} " for i in ids)
    parts = []
    for supervised, run in itertools.islice(runs, EXAMPLE_RUNS):
        ids, half = [token for token, _ in run], EXAMPLE_RUN_TOKENS // 2
        text = decode(ids) if len(ids) <= 2 * half else f"{decode(ids[:half])} ... {decode(ids[-half:])}"
        parts.append(f"[[{text}]]" if supervised else text)
    return "".join(parts) + (" ..." if next(runs, None) else "")
