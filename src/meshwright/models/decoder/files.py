"""The files of the families that the built-in decoder loads. They differ from it only in their experts."""

from collections.abc import Callable

from meshwright.models.language.head import SCORE
from meshwright.models.spec.architecture import Architecture
from meshwright.models.spec.parameters import EMBEDDING, HEAD, decoder_parameters
from meshwright.runtime.fit import check_fit
from meshwright.weights.lazy import LazyTensor
from meshwright.weights.load import tie
from meshwright.weights.mappers import Chain, Mapper, Rename, SideBySide, Split, Stack, Tensors
from meshwright.weights.source import Source

_STALE = "*.rotary_emb.inv_freq"
# Transformers fuses these in memory, and in files that it saves with `save_original_format=False`.
_UNFUSE = Split("*.experts.gate_up_proj", ["*.experts.gate_proj", "*.experts.up_proj"], dim=1)


def family_mapper(arch: Architecture) -> Mapper:
    """The mapper from the names in the family's published files to the decoder's."""
    if not arch.sparse_layers:
        return Chain()
    ours = ("gate_proj", "up_proj", "down_proj")
    mixtral = arch.model_type == "mixtral"
    stacks = [
        Stack(f"*.mlp.experts.#.{theirs}.weight", f"*.mlp.experts.{name}")
        for theirs, name in zip(("w1", "w3", "w2") if mixtral else ours, ours, strict=True)
    ]
    return Chain(Rename("*.block_sparse_moe.*", "*.mlp.*") if mixtral else Chain(), SideBySide(*stacks))


def pretrained_tensors(
    source: Source, arch: Architecture, scores: bool, grow: Callable[[Tensors], Tensors]
) -> dict[str, LazyTensor]:
    """The source's tensors under the decoder's names, checked against the architecture."""
    tensors = dict(grow(Chain(family_mapper(arch), _UNFUSE)(source.tensors())))
    if source.config.get("tie_word_embeddings") and (shared := tensors.get(EMBEDDING) or tensors.get(HEAD)):
        tensors = {EMBEDDING: shared, HEAD: shared} | tensors  # So that a job can untie them.
    if arch.tied:
        tensors = tie(source.name, tensors, {HEAD: EMBEDDING})
    shapes = {parameter.name: parameter.shape for parameter in decoder_parameters(arch)}
    if not scores:
        return check_fit(source.name, tensors, shapes, unused=[_STALE])
    shapes = {name: shape for name, shape in shapes.items() if name != HEAD} | {SCORE: (1, arch.hidden_size)}
    return check_fit(source.name, tensors, shapes, optional=[SCORE], unused=[_STALE, HEAD])
