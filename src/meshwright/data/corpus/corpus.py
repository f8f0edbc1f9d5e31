"""A job's data: its sources opened, split and cut into sequences."""

import logging
from dataclasses import dataclass

from meshwright.config.data import DataConfig, DataSource
from meshwright.data.corpus.packing import Extent
from meshwright.data.corpus.sequences import Sequences
from meshwright.data.corpus.store import Store, open_store
from meshwright.data.progress import printable
from meshwright.data.tokenizers.base import Tokenizer
from meshwright.errors import InputError, nearest

__all__ = ["Corpus", "Sequences", "open_corpus"]

FEW_DOCUMENTS = 100

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    train: tuple[Sequences, ...]
    """The sequences of each source of the mixture."""
    weights: tuple[float, ...]
    """Each source's share of the sequences. They sum to 1."""
    eval: dict[str, Sequences]
    """The held-out sets by name. The only one, if it has no name, is under ""."""
    max_token_id: int
    """The largest id or label in any source."""
    stores: tuple[Store, ...]
    """The rows of each source, for training and then for evaluation."""


def open_corpus(config: DataConfig, tokenizer: Tokenizer | None, *, progress: bool = False) -> Corpus:
    """Prepare what the cache lacks, and map the rest. Any number of processes may call this at once."""
    if tokenizer is not None:
        tokenizer = tokenizer.with_chat_template(config.chat_template)
    _check_options(config, tokenizer)
    stores = []

    def whole(source: DataSource) -> Extent:
        store = open_store(source, tokenizer, config, progress)
        stores.append(store)
        if not progress:  # A command that shows progress prints the notes, or starts ranks that log them.
            for line in store.remarks.note_lines():
                logger.warning("%s, %s", printable(store.name), line)
        return Extent(store, 0, int(store.token_starts[-1]))

    sources = config.train_sources()
    training = [whole(source) for source in sources]
    held_out = {name: [whole(source)] for name, source in config.eval_sources().items()}
    if config.eval_fraction is not None:
        cuts = [_split_point(extent.store, config.eval_fraction) for extent in training]
        held_out["fraction" if held_out else ""] = [
            Extent(e.store, cut, e.stop) for e, cut in zip(training, cuts, strict=True)
        ]
        training = [Extent(e.store, 0, cut) for e, cut in zip(training, cuts, strict=True)]
    train = tuple(Sequences(extent.store.name, [extent], config) for extent in training)
    weights = [source.weight or len(sequences) for source, sequences in zip(sources, train, strict=True)]
    extents = [*training, *(extent for parts in held_out.values() for extent in parts)]
    return Corpus(
        train=train,
        weights=tuple(weight / sum(weights) for weight in weights),
        eval={
            name: Sequences(name or " + ".join(part.store.name for part in parts), parts, config)
            for name, parts in held_out.items()
        },
        max_token_id=max((extent.store.max_id for extent in extents), default=0),
        stores=tuple(stores),
    )


def _check_options(config: DataConfig, tokenizer: Tokenizer | None) -> None:
    words = tokenizer.template_words if tokenizer else frozenset()
    for name in sorted(config.chat_template_kwargs.keys() - words):
        cause = "the chat template does not read it" if words else "there is no chat template"
        advice = f"did you mean {meant}?" if (meant := nearest(name, words)) else "leave it out."
        raise InputError(f"data.chat_template_kwargs.{name} would have no effect, since {cause}; {advice}")


def _split_point(store: Store, fraction: float) -> int:
    """The index of the first held-out token. It starts a row, unless there are few plain documents."""
    by_rows = len(store.labels) > 0 or store.rows >= FEW_DOCUMENTS
    size = store.rows if by_rows else int(store.token_starts[-1])
    kept = size - max(round(size * fraction), 1 if by_rows else 2)
    if kept < 1:
        raise InputError(f"data.eval_fraction={fraction} leaves nothing of {store.name} to train on.")
    return int(store.token_starts[kept]) if by_rows else kept
