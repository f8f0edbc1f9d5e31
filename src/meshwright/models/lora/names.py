"""The names of the weights that adapters add, and their initial values."""

from meshwright.models.init import init_normal
from meshwright.runtime.shards import Shard

DOWN, UP, TOKENS = ".lora_A.weight", ".lora_B.weight", ".lora_tokens"


def is_adapter(name: str) -> bool:
    return name.endswith((DOWN, UP, TOKENS))


def initialize_adapter(shard: Shard, seed: int, nonzero: bool = False) -> None:
    """Draw an adapter. It adds nothing at first, and so `lora_A` gets no first gradient, unless `nonzero`."""
    if shard.name.endswith(DOWN):  # The variance that PEFT draws with.
        init_normal(shard, seed, (3 * shard.shape[-1]) ** -0.5)
    elif nonzero:
        init_normal(shard, seed, 0.02)
    else:
        shard.local.zero_()
