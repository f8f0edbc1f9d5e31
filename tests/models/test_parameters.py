"""The table of the decoder's parameters, against the model that is built."""

from dataclasses import replace

import pytest
import torch

from meshwright.job.build import whole_model
from meshwright.models.decoder.provider import DecoderProvider
from meshwright.models.language.provider import ModelOptions
from meshwright.models.spec.architecture import FAMILIES
from meshwright.models.spec.parameters import decoder_parameters, local_shape
from meshwright.runtime.mesh import Axis, Mesh
from meshwright.runtime.session import alone_on_cpu
from tests.support import tiny_job
from tests.weights import tiny


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("tp", "ep", "lora"),
    [(1, 1, None), (2, 2, {"targets": "all-linear"}), (4, 1, {"targets": ["k_proj", "layers.1.self_attn"]})],
    ids=["whole", "split", "more ranks than key heads"],
)
def test_the_table_has_the_names_shapes_and_cuts_of_the_built_model(family, tp, ep, lora):
    keys = tiny.SIZES | tiny.FAMILIES[family] | {"model_type": family, "vocab_size": 257}
    config = tiny_job(arch=keys, **({"lora": lora} if lora else {}))
    provider = DecoderProvider(keys, None, ModelOptions())
    runtime = replace(alone_on_cpu(), mesh=Mesh(tp=Axis("tp", 0, tp), ep=Axis("ep", 0, ep)))
    model, table = whole_model(config, provider, runtime), decoder_parameters(provider.arch, config.lora)
    assert {name: weight.shape for name, weight in model.named_parameters()} == {
        name: shape for name, shape, _ in table
    }
    with torch.device("meta"):
        provider.parallelize(model, runtime)
    assert {name: weight.shape for name, weight in model.named_parameters()} == {
        name: local_shape(provider.arch, shape, cut, tp, ep) for name, shape, cut in table
    }
