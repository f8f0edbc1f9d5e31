"""QLoRA against bitsandbytes in plain Transformers, and sources that were published in few bits."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from meshwright import InputError, Trainer
from meshwright.job.build import build_model
from meshwright.job.resolve import resolve
from meshwright.kernels.nf4 import nf4_product, pack, unpack
from meshwright.runtime.session import start_runtime
from meshwright.runtime.shards import Box
from meshwright.weights.source import open_source
from tests.lora.support import held_out_loss, job, source
from tests.support import run_command, train


def loaded(folder, **options):
    kind = transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager", **options)


def test_packing_gives_the_values_of_bitsandbytes_and_the_product_its_gradient():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weight = torch.randn(6, 128)
    expected = dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4"))
    assert torch.equal(unpack(pack(weight), 128, torch.float32), expected)
    x, extra = torch.randn(3, 128, requires_grad=True), torch.randn(3, 6, requires_grad=True)
    outputs = nf4_product(x, pack(weight), 128, False, extra, None), x @ expected.T + extra
    torch.testing.assert_close(
        *([out, *torch.autograd.grad(out.square().sum(), (x, extra))] for out in outputs)
    )


@pytest.mark.parametrize(
    ("name", "targets"), [("wide", []), ("gpt2", []), ("wide experts", ["experts"]), ("gpt_oss", ["experts"])]
)
def test_qlora_is_lora_on_the_rounded_weights(tmp_path, name, targets):
    base, lora = (
        source(
            tmp_path, name, **{"gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}}.get(name, {})
        ),
        {"targets": ["all-linear", *targets]},
    )
    model = loaded(base)
    for key, weight in model.named_parameters():
        if key.endswith(("proj", "proj.weight", "c_attn.weight", "c_fc.weight")):
            weight.data = unpack(pack(weight.data), weight.shape[-1], torch.float32).contiguous()
    model.save_pretrained(tmp_path / "rounded")
    config = job(tmp_path, base, lora=lora, model={"quantize": "nf4"}, train={"recompute": "selective"})
    found, expected = train(config), train(job(tmp_path / "plain", str(tmp_path / "rounded"), lora=lora))
    assert [line["grad_norm"] for line in found] == pytest.approx(
        [line["grad_norm"] for line in expected], rel=1e-4
    )
    assert run_command("export", tmp_path / "run", tmp_path / "merged", "--merge")[0] == 0
    assert held_out_loss(loaded(tmp_path / "merged")) == pytest.approx(found[-1]["eval/loss"], rel=1e-5)


def test_a_quantised_weight_takes_four_and_a_half_bits(tmp_path):
    config = job(tmp_path, source(tmp_path, "wide"), lora={}, model={"quantize": "nf4"})
    with start_runtime(config) as runtime:
        layer = build_model(resolve(config, 1), runtime).stages[0].model.layers["0"].mlp.down_proj
    assert 8 * sum(weight.nbytes for weight in layer.parameters(recurse=False)) == 4.5 * 72 * 256


def republish(folder, change, settings):
    tensors = {}
    for name, tensor in load_file(Path(folder, "model.safetensors")).items():
        tensors |= change(name, tensor)
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    config = json.loads(Path(folder, "config.json").read_text())
    Path(folder, "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def in_float8(folder, side):
    def change(name, tensor):
        if not name.endswith("proj.weight"):
            return {name: tensor}
        scales = torch.rand([-(-size // side) for size in tensor.shape]) / 100 + 0.002
        return {name: (tensor * 100).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    republish(
        folder,
        change,
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [side] * 2},
    )
    return transformers.FineGrainedFP8Config(dequantize=True, weight_block_size=(side, side))


def in_mxfp4(folder, _):
    def change(name, tensor):
        if not name.endswith("_proj"):
            return {name: tensor}
        shape = len(tensor), tensor.shape[2], tensor.shape[1] // 32
        blocks, scales = (
            torch.randint(*args, dtype=torch.uint8) for args in ((256, (*shape, 16)), (120, 124, shape))
        )
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}

    republish(folder, change, {"quant_method": "mxfp4", "modules_to_not_convert": []})
    return transformers.Mxfp4Config(dequantize=True)


@pytest.mark.parametrize(
    ("name", "publish"), [("wide", in_float8), ("wide experts", in_float8), ("gpt_oss", in_mxfp4)]
)
def test_a_quantised_source_starts_at_the_loss_of_its_dequantised_weights(tmp_path, name, publish):
    torch.manual_seed(0)
    settings = publish(base := source(tmp_path, name), 8)
    export = {"dir": str(tmp_path / "export")}
    lines = train(job(tmp_path, base, train={"eval_at_start": True}, export=export))
    reference, report = loaded(base, quantization_config=settings, output_loading_info=True)
    if any(key.endswith("_scale_inv") for key in report["unexpected_keys"]):
        pytest.skip("This Transformers drops the scales of experts, so it is no reference.")
    assert lines[0]["eval/loss"] == pytest.approx(held_out_loss(reference.float()), rel=1e-5)
    assert held_out_loss(loaded(tmp_path / "export")) == pytest.approx(lines[-1]["eval/loss"], rel=1e-5)
    for tensor in (t for t in open_source(base).tensors().values() if len(t.shape) > 1):
        box = Box(tuple(size // 3 for size in tensor.shape), tuple(size // 2 for size in tensor.shape))
        assert torch.equal(tensor.read(box), tensor.whole()[box.slices])


def test_short_last_blocks_are_read_and_other_schemes_are_refused_by_name(tmp_path):
    in_float8(base := source(tmp_path, "wide"), 48)
    name, stored = "model.layers.0.mlp.up_proj.weight", load_file(Path(base, "model.safetensors"))
    scales = stored[f"{name}_scale_inv"].repeat_interleave(48, 0).repeat_interleave(48, 1)[:256, :72]
    assert torch.equal(open_source(base).tensors()[name].whole(), stored[name].float() * scales)
    republish(base, lambda name, tensor: {name: tensor}, {"quant_method": "gptq"})
    with pytest.raises(InputError, match="quantized with gptq"):
        Trainer(job(tmp_path, base))
