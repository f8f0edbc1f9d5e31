"""The built-in decoder with faults planted in it, and a task that depends on its callback."""

from dataclasses import replace
from pathlib import Path

import torch

from meshwright.kernels.choose import choose_kernels
from meshwright.models.choose import model_options
from meshwright.models.decoder.provider import DecoderProvider
from meshwright.observe.callbacks import Callback
from meshwright.parallel.splits import LocalPart, splits_of
from meshwright.runtime.environment import get_rank
from meshwright.tasks.language import LanguageTask
from tests.support import DENSE


class Faulty(DecoderProvider):
    def __init__(self, config):
        super().__init__(DENSE, None, model_options(config))


class MissingReduction(Faulty):
    def parallelize(self, module, runtime):
        super().parallelize(module, runtime)
        # Taken for a split weight, its gradient is not summed over tp.
        splits_of(module.model.layers["3"].input_layernorm)["weight"] = LocalPart(
            "tp", 0, 0, DENSE["hidden_size"]
        )


class InitByRank(Faulty):
    def initialize(self, shard, seed):
        super().initialize(shard, seed + get_rank() * ("layers.2.mlp.up_proj" in shard.name))


class HalvedKeyGradient(Faulty):
    """Its attention is right in float32. In bfloat16 the output is right, and the keys' gradient is not."""

    def build(self, stage, runtime):
        kernels = choose_kernels(runtime.device, runtime.dtype)

        def attention(q, k, *rest):
            return kernels.attention(q, (k + k.detach()) / 2 if k.dtype == torch.bfloat16 else k, *rest)

        faulty = self.with_options(kernels=replace(kernels, attention=attention))
        return DecoderProvider.build(faulty, stage, runtime)


class NeedsItsStart(LanguageTask, Callback):
    def on_start(self, trainer):
        self.log = Path(trainer.config.run.dir, f"step-{trainer.step}-rank-{trainer.runtime.rank}.txt")
        self.log.write_text(" ".join(trainer.state_dict()))

    def before_batch(self, batch, context):
        assert "model.norm.weight" in self.log.read_text()


needs_its_start = NeedsItsStart()
