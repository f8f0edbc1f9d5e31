"""A task of its own, with accuracy, under a pipeline. The model finds a sequence's most frequent token.

meshwright train examples/sequence_classifier.toml --nproc 4
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import meshwright as mw

CLASSES, WIDTH, LAYERS = 4, 32, 2
PAD = CLASSES


def sequences(count):
    rows = [torch.randint(CLASSES, (length,)) for length in torch.randint(3, 12, (count,))]
    return [(row, row.bincount().argmax()) for row in rows]


def collate(samples):
    rows, labels = zip(*samples, strict=True)
    return {"ids": pad_sequence(rows, batch_first=True, padding_value=PAD), "labels": torch.stack(labels)}


def data():
    return mw.Data(train=sequences(2000), eval=sequences(101), collate=collate)


class Encoder(nn.Module):
    """One stage. Its layers keep the numbers that they have in the whole model."""

    def __init__(self, stage):
        super().__init__()
        self.embed = nn.Embedding(CLASSES + 1, WIDTH) if stage.is_first else None
        self.layers = nn.ModuleDict()
        for index in stage.share(LAYERS):
            self.layers[str(index)] = nn.TransformerEncoderLayer(WIDTH, 4, 64, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, CLASSES) if stage.is_last else None

    def forward(self, x=None, *, ids):
        """`x` comes from the stage before. Every stage gets the task's keyword inputs."""
        padding = ids == PAD
        if self.embed is not None:
            x = self.embed(ids)
        for layer in self.layers.values():
            x = layer(x, src_key_padding_mask=padding)
        if self.head is None:
            return x
        return self.head(x.masked_fill(padding[..., None], 0).sum(1) / (~padding).sum(1, keepdim=True))


class Provider(mw.ModelProvider):
    supports = ("pp",)

    def build(self, stage, runtime):
        return Encoder(stage)


class Classify(mw.Task):
    def inputs(self, batch, context):
        return {"ids": batch["ids"]}

    def loss(self, logits, batch, context):
        context.metrics["accuracy"].update(logits, batch["labels"])
        return F.cross_entropy(logits.float(), batch["labels"], reduction="none")

    def metrics(self):
        return {"accuracy": mw.Accuracy()}

    def tokens(self, batch):
        return (batch["ids"] != PAD).sum(1)
