"""A plain module, which gets FSDP with no further code. It tells the direction of noisy stripes.

meshwright train examples/image_classifier.toml --nproc 2
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import meshwright as mw


def stripes(count):
    labels = torch.randint(4, (count,))
    angle = labels.view(-1, 1, 1) * torch.pi / 4
    y, x = torch.arange(12).view(-1, 1), torch.arange(12)
    waves = torch.sin(1.5 * (x * angle.cos() + y * angle.sin()) + 6 * torch.rand(count, 1, 1))
    return TensorDataset((waves + torch.randn_like(waves))[:, None], labels)


def data():
    return mw.Data(train=stripes(1000), eval=stripes(100))


def model():
    def block(inputs, outputs):  # BatchNorm would make a sample's output depend on its micro-batch.
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3), nn.GroupNorm(2, outputs), nn.GELU())

    return nn.Sequential(block(1, 8), block(8, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))


class Classify(mw.Task):
    def inputs(self, batch, context):
        images, _ = batch
        return images

    def loss(self, logits, batch, context):
        _, labels = batch
        context.metrics["accuracy"].update(logits, labels)
        return F.cross_entropy(logits.float(), labels, reduction="none")

    def predict(self, logits, batch, context):
        return logits.argmax(-1)

    def metrics(self):
        return {"accuracy": mw.Accuracy()}


if __name__ == "__main__":  # The same objects, given in Python. This also runs under torchrun.
    settings = {"run": {"dir": "runs/stripes"}, "train": {"steps": 40}, "optimizer": {"lr": 0.02}}
    with mw.Trainer(settings, model=model, task=Classify(), data=data) as trainer:
        trainer.fit()
        guesses = trainer.predict()
        if trainer.runtime.is_main_process:
            print("The first held-out images are of class", [int(guess) for guess in guesses[:8]])
