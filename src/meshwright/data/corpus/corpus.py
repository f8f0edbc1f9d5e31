"""A job's data: its sources opened, split and cut into sequences."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from meshwright.config.data import DataConfig, DataSource
from meshwright.config.task import RowKind
from meshwright.data.corpus.answers import RatedRows, with_next_answer
from meshwright.data.corpus.packing import Extent
from meshwright.data.corpus.sequences import Arrays, Sequences
from meshwright.data.corpus.store import Store, open_store
from meshwright.data.progress import printable
from meshwright.data.tokenizers.base import Tokenizer
from meshwright.errors import InputError, nearest

FEW_DOCUMENTS = 100
Samples = Sequences | RatedRows
_Part = tuple[Store, range]
"""A range of a store: of its tokens if it holds documents, and otherwise of its rows."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    train: tuple[Samples, ...]
    """The sequences of each source of the mixture."""
    weights: tuple[float, ...]
    """Each source's share of the sequences. They sum to 1."""
    eval: dict[str, Samples]
    """The held-out sets by name. The only one, if it has no name, is under ""."""
    max_token_id: int
    """The largest id or label in any source."""
    stores: tuple[Store, ...]
    """The rows of each source, for training and then for evaluation."""
    kind: RowKind = "documents"
    with_next: Callable[[Arrays, Arrays], Arrays] | None = None
    """It adds to a sample what it needs of the next one in the global batch."""


def open_corpus(
    config: DataConfig, tokenizer: Tokenizer | None, kind: RowKind = "documents", *, progress: bool = False
) -> Corpus:
    """Prepare what the cache lacks, and map the rest. Any number of processes may call this at once."""
    if tokenizer is not None:
        tokenizer = tokenizer.with_chat_template(config.chat_template)
    _check_options(config, tokenizer, kind)
    stores, end_ids = [], tokenizer.stop_ids if tokenizer else ()

    def whole(source: DataSource) -> _Part:
        store = open_store(source, tokenizer, config, kind, progress)
        stores.append(store)
        if not progress:  # A command that shows progress prints the notes, or starts ranks that log them.
            for line in store.remarks.note_lines():
                logger.warning("%s, %s", printable(store.name), line)
        return store, range(int(store.token_starts[-1]) if kind == "documents" else store.rows)

    def samples(name: str, parts: list[_Part]) -> Samples:
        name = name or " + ".join(store.name for store, _ in parts)
        if kind == "documents":
            return Sequences(name, [Extent(store, span.start, span.stop) for store, span in parts], config)
        return RatedRows(name, parts, config, end_ids)

    sources = config.train_sources()
    training = [whole(source) for source in sources]
    held_out = {name: [whole(source)] for name, source in config.eval_sources().items()}
    if config.eval_fraction is not None:
        cuts = [(store, span, _split_point(store, config.eval_fraction, kind)) for store, span in training]
        held_out["fraction" if held_out else ""] = [(store, span[cut:]) for store, span, cut in cuts]
        training = [(store, span[:cut]) for store, span, cut in cuts]
    train = tuple(samples("", [part]) for part in training)
    weights = [source.weight or len(sequences) for source, sequences in zip(sources, train, strict=True)]
    return Corpus(
        train=train,
        weights=tuple(weight / sum(weights) for weight in weights),
        eval={name: samples(name, parts) for name, parts in held_out.items()},
        max_token_id=max((store.max_id for store in stores), default=0),
        stores=tuple(stores),
        kind=kind,
        with_next=partial(with_next_answer, end_ids=end_ids) if kind == "labelled" else None,
    )


def _check_options(config: DataConfig, tokenizer: Tokenizer | None, kind: RowKind) -> None:
    unused = {
        "pack=true": config.pack and "pack" in config.model_fields_set,
        'overlong="split"': config.overlong == "split",
        f'learn_turns="{config.learn_turns}"': config.learn_turns != "all",
    }
    for setting in filter(unused.get, unused) if kind != "documents" else ():
        raise InputError(f"data.{setting} would have no effect on this task, in which a row is one sample.")
    words = tokenizer.template_words if tokenizer else frozenset()
    for name in sorted(config.chat_template_kwargs.keys() - words):
        cause = "the chat template does not read it" if words else "there is no chat template"
        advice = f"did you mean {meant}?" if (meant := nearest(name, words)) else "leave it out."
        raise InputError(f"data.chat_template_kwargs.{name} would have no effect, since {cause}; {advice}")


def _split_point(store: Store, fraction: float, kind: RowKind) -> int:
    """Where the held-out part begins. That is at a row, unless there are few plain documents."""
    by_rows = kind != "documents" or len(store.labels) > 0 or store.rows >= FEW_DOCUMENTS
    size = store.rows if by_rows else int(store.token_starts[-1])
    kept = size - max(round(size * fraction), 1 if by_rows else 2)
    if kept < 1:
        raise InputError(f"data.eval_fraction={fraction} leaves nothing of {store.name} to train on.")
    return int(store.token_starts[kept]) if by_rows and kind == "documents" else kept
