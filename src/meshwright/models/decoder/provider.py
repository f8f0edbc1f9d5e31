"""The built-in decoder as a `ModelProvider`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from meshwright.config import Config, DistributedConfig
from meshwright.kernels.attention import flash_attention
from meshwright.kernels.choose import choose_kernels
from meshwright.kernels.compiling import compiles
from meshwright.kernels.flash_versions import activate_newest_flash
from meshwright.kernels.float8 import float8_linear, require_torchao
from meshwright.models.decoder.files import family_mapper, load_pretrained
from meshwright.models.decoder.layers import Setting
from meshwright.models.decoder.model import Decoder
from meshwright.models.decoder.stream import Stream, on_host
from meshwright.models.init import init_normal
from meshwright.models.provider import ModelProvider, Stage
from meshwright.models.spec.architecture import read_architecture
from meshwright.models.spec.layout import check_layout, stage_layers
from meshwright.models.spec.parameters import flops_per_token
from meshwright.parallel.tensor import TensorParallel
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Shard
from meshwright.runtime.transfer import upload
from meshwright.weights.mappers import Mapper
from meshwright.weights.source import Source

# The fields of `Architecture` that checkpoints record. A new one needs a default in job/identity.py.
IDENTITY_FIELDS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "layers", "heads", "kv_heads"),
    *("head_dim", "norm_eps", "init_std", "tied", "pad_id", "rope", "windows"),
    *("qkv_bias", "output_bias", "mlp_bias", "qk_norm"),
    *("sparse_layers", "experts", "top_k", "expert_size", "norm_top_k", "aux_loss_coef"),
)


class DecoderProvider(ModelProvider):
    supports = ("tp", "pp", "cp", "ep")

    def __init__(self, config: dict[str, Any], source: Source | None, job: Config) -> None:
        """`config` holds the keys of `config.json`."""
        self.config, self.source, self._job = config, source, job
        self.arch = read_architecture(config)
        self.vocab_size = self.arch.vocab_size

    def check(self, layout: DistributedConfig) -> None:
        check_layout(self.arch, layout)
        if self._job.train.float8:
            require_torchao()

    def stage_layers(self, layout: DistributedConfig) -> list[range]:
        return stage_layers(self.arch, layout, self._job.data.seq_len)

    def build(self, stage: Stage, runtime: Runtime) -> Decoder:
        layout, mesh = runtime.layout, runtime.mesh
        layers = self.stage_layers(layout)[stage.index] if stage.count > 1 else range(self.arch.layers)
        tp = TensorParallel(mesh.tp, layout.sequence_parallel)
        compiled, recipe = compiles(self._job.train.compile, runtime.device), self._job.train.float8
        kernels = choose_kernels(runtime.device, runtime.dtype, compiled)
        if kernels.attention is flash_attention:
            activate_newest_flash(runtime.device, self.arch.head_dim)
        linear = None if recipe is None else float8_linear(recipe, runtime.device, kernels.linear)
        setting = Setting(kernels, mesh, tp, linear)
        return Decoder(self.arch, stage, layers, setting, self._job.model.balancing, layout.loss_parallel)

    def parallelize(self, module: nn.Module, runtime: Runtime) -> None:
        assert isinstance(module, Decoder)
        module.split()

    def prepare_inputs(self, inputs: Any, runtime: Runtime, earlier: Any = None) -> Any:
        """Add the stream of real tokens, which every stage and a reference model then share."""
        if not isinstance(inputs, Mapping) or "input_ids" not in inputs:
            return inputs
        targets = None if inputs.get("output") in ("logits", "hidden") else inputs.get("targets")
        rows = on_host(inputs["input_ids"], inputs.get("position_ids"), inputs.get("attention_mask"), targets)
        if earlier is not None and earlier["stream"].is_of(rows):
            return {**inputs, "stream": earlier["stream"]}
        return {**inputs, "stream": Stream(rows, self.vocab_size, runtime.mesh, runtime.device)}

    def load(self, shards: Sequence[Shard], runtime: Runtime) -> Collection[str]:
        return () if self.source is None else load_pretrained(self.source, self.arch, shards)

    def initialize(self, shard: Shard, seed: int) -> None:
        if shard.name.endswith("norm.weight"):
            shard.local.fill_(1)
        elif shard.name.endswith("bias"):
            shard.local.zero_()
        else:
            init_normal(shard, seed, self.arch.init_std)

    def mapper(self) -> Mapper:
        return family_mapper(self.arch)

    def count_step(self, stages: Sequence[nn.Module], runtime: Runtime) -> torch.Tensor | None:
        """[sparse layers, experts]: how many of this rank's tokens chose each."""
        if not self.arch.experts:
            return None
        layers = self.arch.sparse_layers
        load = torch.zeros(len(layers), self.arch.experts, dtype=torch.int64, device=runtime.device)
        for decoder in _decoders(stages):
            if decoder.load is not None:
                first = layers.index(decoder.sparse_layers[0])
                load[first : first + len(decoder.load)], decoder.load = decoder.load, None
        return load

    def use_counts(
        self, counts: torch.Tensor, stages: Sequence[nn.Module], runtime: Runtime, applied: bool
    ) -> dict[str, float]:
        """Move the balancing biases by the experts' load, and report it."""
        self.last_load = load = counts.long()
        """[sparse layers, experts]: how many of the last step's tokens chose each."""
        if applied and self._job.model.balancing == "bias":
            direction = upload((load.sum(1, keepdim=True) - load * self.arch.experts).sign(), runtime.device)
            for decoder in _decoders(stages):
                for layer in decoder.sparse_layers:
                    bias = decoder.model.layers[str(layer)].mlp.gate.balancing_bias
                    row = self.arch.sparse_layers.index(layer)
                    bias.add_(direction[row], alpha=self._job.model.balancing_bias_rate)
        relative = load * self.arch.experts / load.sum(1, keepdim=True).clamp(min=1)
        return {
            "experts/max_load": relative.max().item(),
            "experts/min_load": relative.min().item(),
            "experts/load_spread": relative.std(dim=1, correction=0).mean().item(),
        }

    def describe(self) -> str:
        return f"{self.arch.model_type} in the built-in decoder"

    def identity(self) -> dict[str, Any]:
        identity = {f"model {name}": getattr(self.arch, name) for name in IDENTITY_FIELDS}
        identity["model rope"] = self.arch.rope.model_dump(exclude_defaults=True)
        identity["model.source"] = self.source and self.source.identity
        if self.arch.experts:
            identity["model.balancing"] = self._job.model.balancing
            identity["model.balancing_bias_rate"] = self._job.model.balancing_bias_rate
        return identity

    def flops_per_token(self, seq_len: int) -> float:
        return flops_per_token(self.arch, seq_len)


def _decoders(stages: Sequence[nn.Module]) -> list[Decoder]:
    return [stage for stage in stages if isinstance(stage, Decoder)]
