"""The built-in decoder with faults planted in it."""

from meshwright.models.decoder.provider import DecoderProvider
from meshwright.parallel.splits import Split, splits_of
from meshwright.runtime.environment import get_rank
from tests.support import DENSE


class Faulty(DecoderProvider):
    def __init__(self, config):
        super().__init__(DENSE, None, config)


class MissingReduction(Faulty):
    def parallelize(self, module, runtime):
        super().parallelize(module, runtime)
        # Taken for a split weight, its gradient is not summed over tp.
        splits_of(module.model.layers["3"].input_layernorm)["weight"] = Split(
            "tp", 0, 0, DENSE["hidden_size"]
        )


class InitByRank(Faulty):
    def initialize(self, shard, seed):
        super().initialize(shard, seed + get_rank() * ("layers.2.mlp.up_proj" in shard.name))
