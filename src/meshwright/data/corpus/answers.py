"""Pairs and labelled rows as samples. Nothing is packed: a sample is one row of the file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from meshwright.config.data import DataConfig
from meshwright.data.corpus.cache import ArrayWriter, EntryInfo, digest, map_array, open_entry
from meshwright.data.corpus.sequences import PADDING, Arrays, Stats, locate
from meshwright.data.corpus.store import Store
from meshwright.data.read.rows import IGNORE
from meshwright.errors import InputError

_BLOCK = 1 << 14


class Answer(NamedTuple):
    """A prompt with one answer."""

    ids: np.ndarray
    learned: np.ndarray
    """Whether each token is the answer's. Nothing predicts the first, so it never is."""

    def cut(self, length: int, end_ids: Sequence[int]) -> "Answer":
        """At most `length` tokens. An answer keeps its end token, or its model would unlearn to stop."""
        if len(self.ids) <= length or not self.learned.any():
            return Answer(self.ids[:length], self.learned[:length])
        last = int(np.flatnonzero(self.learned)[-1])
        ending = len(self.ids) - last if self.ids[last] in end_ids else 0
        if ending >= length or not self.learned[: length - ending].any():
            return Answer(self.ids[:length], np.zeros(length, bool))
        kept = np.r_[: length - ending, len(self.ids) - ending : len(self.ids)]
        return Answer(self.ids[kept], self.learned[kept])

    def arrays(self, length: int) -> Arrays:
        out = {
            key: np.full(length, PADDING[key], np.int64) for key in ("input_ids", "attention_mask", "targets")
        }
        size = len(self.ids)
        out["input_ids"][:size], out["attention_mask"][:size] = self.ids, 1
        out["targets"][: size - 1] = np.where(self.learned, self.ids, IGNORE)[1:]
        return out


def stored_answers(store: Store, row: int) -> list[Answer]:
    """The one or two answers of a row. Where the store has no labels, the prompt is what the two share."""
    parts = range(row * store.parts, (row + 1) * store.parts)
    ids = [store.tokens(*store.token_starts[part : part + 2].tolist()).astype(np.int64) for part in parts]
    labels = [store.labels[slice(*store.label_starts[part : part + 2])] for part in parts]
    if any(map(len, labels)):
        return [Answer(a, (b != IGNORE) & (np.arange(len(a)) > 0)) for a, b in zip(ids, labels, strict=True)]
    most = max(min(map(len, ids)) - 1, 0)
    shared = max(int(np.append(ids[0][:most] != ids[-1][:most], True).argmax()), 1)
    return [Answer(tokens, np.arange(len(tokens)) >= shared) for tokens in ids]


class RatedRows:
    """`rows[i]` gives `input_ids`, `attention_mask` and `targets`, of which the prompt has none.

    For a pair each is [2, seq_len], with the chosen answer first, and there is a `margin`. For a labelled
    row each is [seq_len], and there is a `label`.
    """

    def __init__(
        self, name: str, parts: Sequence[tuple[Store, range]], config: DataConfig, end_ids: Sequence[int]
    ) -> None:
        self.name, self.seq_len, self._overlong, self._end_ids = (
            name,
            config.seq_len,
            config.overlong,
            end_ids,
        )
        self.sequences_per_sample = parts[0][0].parts
        self._parts, keys, counts = [], [], Counter[str]()
        for store, rows in parts:
            keys.append(digest(store.digest, rows.start, rows.stop, config.seq_len, config.overlong, end_ids))
            counts.update(self._open_index(store, rows, keys[-1])["counts"])
            counts["dropped"] += store.empty_rows if rows.start == 0 else 0
            self._parts.append((store, map_array(store.folder / f"index-{keys[-1]}" / "rows.bin")))
        self.stats, self.fingerprint = Stats(**counts), digest(keys)
        if not len(self):
            cause = f"each row has an answer that is empty, or that data.seq_len={config.seq_len} cuts off"
            if self.stats.equal and not counts["truncated"]:
                cause = f"the answers of each pair are equal, at least up to data.seq_len={config.seq_len}"
            raise InputError(f"{name} leaves nothing to learn: {cause}.")

    def _open_index(self, store: Store, rows: range, key: str) -> EntryInfo:
        folder = store.folder / f"index-{key}"

        def write() -> EntryInfo:
            counts = Counter(dict.fromkeys(Stats.__dataclass_fields__, 0))
            with closing(ArrayWriter(folder, ["rows"], {})) as writer:
                for start in range(0, len(rows), _BLOCK):
                    writer.append("rows", list(self._usable(store, rows[start : start + _BLOCK], counts)))
                writer.sync()
            return {"counts": dict(counts)}

        return open_entry(folder, write, waiting=lambda: None)

    def _usable(self, store: Store, rows: range, counts: Counter[str]) -> Iterator[int]:
        for row in rows:
            whole = stored_answers(store, row)
            longest = max(len(answer.ids) for answer in whole)
            if (is_long := longest > self.seq_len) and self._overlong == "refuse":
                raise InputError(
                    f"{store.origin(row)}: {longest:,} tokens do not fit data.seq_len={self.seq_len}; "
                    'raise it, or set data.overlong to "truncate" or "drop".'
                )
            answers = [answer.cut(self.seq_len, self._end_ids) for answer in whole]
            is_unwanted = is_long and self._overlong == "drop"
            is_equal = (
                len(answers) == 2 and np.array_equal(answers[0].ids, answers[1].ids) and not is_unwanted
            )
            if is_equal or is_unwanted or not all(answer.learned.any() for answer in answers):
                counts.update(dropped=1, equal=int(is_equal))
                continue
            counts.update(documents=1, truncated=int(is_long))
            for answer in answers:
                counts.update(tokens=len(answer.ids), supervised_tokens=int(answer.learned.sum()))
            yield row

    def __len__(self) -> int:
        return self.stats.documents

    @property
    def part_names(self) -> list[str]:
        return [store.name for store, _ in self._parts]

    def locate(self, index: int) -> tuple[int, int]:
        return locate([len(rows) for _, rows in self._parts], index)

    def _row(self, index: int) -> tuple[Store, int]:
        part, index = self.locate(index)
        return self._parts[part][0], int(self._parts[part][1][index])

    def origins(self, index: int) -> list[tuple[str, slice]]:
        store, row = self._row(index)
        return [(store.origin(row), slice(None))]

    def __getitem__(self, index: int) -> Arrays:
        store, row = self._row(index)
        value = np.array(store.values[row * store.parts])
        arrays = [a.cut(self.seq_len, self._end_ids).arrays(self.seq_len) for a in stored_answers(store, row)]
        if len(arrays) == 1:
            return arrays[0] | {"label": value != 0}
        return {key: np.stack([each[key] for each in arrays]) for key in arrays[0]} | {"margin": value}


def with_next_answer(sample: Arrays, following: Arrays, end_ids: Sequence[int]) -> Arrays:
    """Add the sample's prompt with the `following` sample's answer, under keys that begin with `next_`."""
    mine, theirs = (answer_of(arrays) for arrays in (sample, following))
    prompt, answer = slice(mine.learned.argmax()), slice(theirs.learned.argmax(), None)
    mixed = Answer(*(np.concatenate([a[prompt], b[answer]]) for a, b in zip(mine, theirs, strict=True)))
    length = len(sample["input_ids"])
    return sample | {f"next_{key}": v for key, v in mixed.cut(length, end_ids).arrays(length).items()}


def answer_of(arrays: Arrays) -> Answer:
    """The inverse of `Answer.arrays`."""
    size = int(arrays["attention_mask"].sum())
    return Answer(arrays["input_ids"][:size], np.append(False, arrays["targets"][: size - 1] != IGNORE))
