"""The workloads of `make bench-gpu`. Weights are random and in bfloat16, so nothing is downloaded."""

from dataclasses import dataclass, replace

QWEN_1_5B = {
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "rope_theta": 1000000.0,
    "tie_word_embeddings": True,
}
LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
STEPS = 4
"""The first one compiles and is not timed. At full size a step takes ten seconds or more."""
TARGET_RATIO = 1.5


@dataclass(frozen=True)
class Workload:
    config: dict
    length: int
    rows: int
    """Sequences a step."""
    micro_batch: int
    trainer_micro_batch: int
    """The largest power of two with which the Trainer fits 80 GB. Recomputing would cost it more."""
    target: int
    """Tokens a second on one H100."""
    lora_rank: int | None = None

    def tiny(self):
        return replace(self, config=self.config | TINY, length=16, rows=2 * self.micro_batch)


WORKLOADS = {
    "qwen2.5-1.5b": Workload(QWEN_1_5B, 1024, 512, micro_batch=16, trainer_micro_batch=8, target=59_000),
    "llama3-8b-lora": Workload(
        LLAMA_8B, 4096, 32, micro_batch=2, trainer_micro_batch=1, target=13_000, lora_rank=16
    ),
}
