"""The built-in decoder as a `ModelProvider`."""

from typing import Any

from meshwright.config import DistributedConfig
from meshwright.errors import InputError
from meshwright.kernels.attention import flash_attention
from meshwright.kernels.flash_versions import activate_newest_flash
from meshwright.kernels.float8 import float8_linear, require_torchao
from meshwright.models.decoder.files import family_mapper, pretrained_tensors
from meshwright.models.decoder.layers import LayerContext
from meshwright.models.decoder.model import Decoder
from meshwright.models.init import init_normal
from meshwright.models.language.balancing import Balancing
from meshwright.models.language.provider import LanguageModelProvider, ModelOptions
from meshwright.models.provider import Stage
from meshwright.models.spec.architecture import read_architecture
from meshwright.models.spec.layout import check_layout, stage_layers
from meshwright.models.spec.parameters import EMBEDDING, HEAD, flops_per_token
from meshwright.parallel.tensor import TensorParallel
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Shard
from meshwright.weights.lazy import LazyTensor
from meshwright.weights.mappers import Mapper
from meshwright.weights.source import Source

# The fields of `Architecture` that checkpoints record. A new one needs a default in job/identity.py.
IDENTITY_FIELDS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "layers", "heads", "kv_heads"),
    *("head_dim", "norm_eps", "init_std", "tied", "pad_id", "rope", "windows"),
    *("qkv_bias", "output_bias", "mlp_bias", "qk_norm"),
    *("sparse_layers", "experts", "top_k", "expert_size", "norm_top_k", "aux_loss_coef"),
)


class DecoderProvider(LanguageModelProvider):
    implementation = "builtin"
    supports = ("tp", "pp", "cp", "ep")
    supports_float8 = uses_every_weight = True

    def __init__(self, config: dict[str, Any], source: Source | None, options: ModelOptions) -> None:
        super().__init__(config, source, options)
        self.arch = arch = read_architecture(config)
        self.vocab_size = arch.vocab_size
        self.omitted_ties = {HEAD: EMBEDDING} if arch.tied and not options.scores else {}
        self.shares_prompts = not arch.experts  # Experts are balanced over each answer with its prompt.
        if options.balancing == "bias" and not arch.experts:
            raise InputError("model.balancing='bias' needs a model with experts; leave it out.")
        self.balancing = Balancing(
            arch.sparse_layers,
            arch.experts,
            arch.top_k,
            aux_loss_coef=max(arch.aux_loss_coef, 0) if options.balancing == "aux_loss" else 0,
            bias_rate=options.balancing_bias_rate if options.balancing == "bias" else None,
        )

    def check(self, layout: DistributedConfig) -> None:
        check_layout(self.arch, layout)
        if self.options.float8:
            require_torchao()

    def build(self, stage: Stage, runtime: Runtime) -> Decoder:
        arch, layout, head = self.arch, runtime.layout, self.make_head(runtime)
        layers = range(arch.layers)
        if stage.count > 1:
            layers = stage_layers(arch, layout, self.options.seq_len)[stage.index]
        kernels, recipe = head.kernels, self.options.float8
        if kernels.attention is flash_attention:
            activate_newest_flash(runtime.device, arch.head_dim)
        float8 = None if recipe is None else float8_linear(recipe, runtime.device, kernels.linear)
        tp = TensorParallel(runtime.mesh.tp, layout.sequence_parallel)
        return Decoder(
            arch,
            stage,
            layers,
            LayerContext(kernels, runtime.mesh, tp, float8),
            head,
            self.balancing,
            self.options.scores,
        )

    def parallelize(self, module: Any, runtime: Runtime) -> None:
        module.split()

    def pretrained_tensors(self) -> dict[str, LazyTensor]:
        return (
            pretrained_tensors(self.source, self.arch, self.options.scores, self.grow) if self.source else {}
        )

    @property
    def vocabulary_weights(self) -> list[str]:
        return [EMBEDDING] if self.arch.tied else [EMBEDDING, HEAD]

    def projections(self, module: Any) -> list[str]:
        return [name for name, _ in module.named_parameters() if name.endswith(("_proj.weight", "_proj"))]

    def initialize(self, shard: Shard, seed: int) -> None:
        if shard.name.endswith("norm.weight"):
            shard.local.fill_(1)
        elif shard.name.endswith("bias"):
            shard.local.zero_()
        else:
            init_normal(shard, seed, self.arch.init_std)

    def mapper(self) -> Mapper:
        return family_mapper(self.arch)

    def describe(self) -> str:
        return f"{self.arch.model_type} in the built-in decoder"

    def architecture(self) -> dict[str, Any]:
        fields = {f"model {name}": getattr(self.arch, name) for name in IDENTITY_FIELDS}
        return fields | {"model rope": self.arch.rope.model_dump(exclude_defaults=True)}

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        if self.arch.experts:
            identity["model.balancing"] = self.options.balancing
            identity["model.balancing_bias_rate"] = self.options.balancing_bias_rate
        return identity

    def flops_per_token(self, seq_len: int) -> float:
        return flops_per_token(self.arch, seq_len)
