"""The `[data]` section."""

from meshwright.config.section import Positive, Section


class DataConfig(Section):
    """What to train on, and how it becomes sequences."""

    train: str | None = None
    """A file, glob or folder."""
    eval: str | None = None
    """Held-out data, in the same forms."""
    tokenizer: str | None = None
    """`bytes`, a Hub id or a folder. Default: the model's own, or `bytes` for a model from scratch."""
    seq_len: Positive = 512
    """Positions in a sequence."""
    pack: bool = True
    """Fill each sequence with several documents. Off: one row a sequence."""
    shuffle: bool = True
    """Take the sequences in a seeded order that changes each epoch. Off: in the files' order."""
    cache_dir: str | None = None
    """Where tokenized data is kept."""

    def absolute(self) -> "DataConfig":
        """A copy whose paths mean the same from any working directory."""
        return self
