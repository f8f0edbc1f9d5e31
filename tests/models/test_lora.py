import peft
import pytest
import torch
from transformers.pytorch_utils import Conv1D

from meshwright.checkpoint.store import find_checkpoint
from meshwright.config.lora import LoraConfig
from meshwright.errors import InputError
from meshwright.export.run import export_run
from meshwright.kernels.choose import Kernels
from meshwright.models.decoder.layers import LayerContext
from meshwright.models.lora.layers import add_adapters
from meshwright.models.lora.names import is_adapter
from meshwright.parallel.tensor import TensorParallel
from meshwright.runtime.mesh import Axis, Mesh
from tests.support import DENSE, SPARSE, assert_same_run, tiny_job, train
from tests.weights import tiny


def test_training_follows_peft_from_the_same_adapter(tmp_path):
    source = tiny.save_model(tmp_path / "source")
    sections = {"lora": {"rank": 3, "alpha": 5}, "schedule": {"name": "constant"}}
    sections["train"] = {"steps": 4, "max_grad_norm": 0}
    train(tiny.job(tmp_path, source, run={"dir": str(tmp_path / "still")}, optimizer={"lr": 0}, **sections))
    start = export_run(tmp_path / "still", tmp_path / "start")
    model = peft.PeftModel.from_pretrained(tiny.load_model(source), start, is_trainable=True)
    torch.testing.assert_close(tiny.log_probs(model), tiny.log_probs(tiny.load_model(source)))

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.9, 0.95), weight_decay=0.1)
    for line in train(tiny.job(tmp_path, source, **sections)):
        loss = model(input_ids=tiny.IDS, labels=tiny.IDS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("arch", "layout"),
    [
        (DENSE, {"tp": 2, "dp_shard": 2}),
        (DENSE, {"pp": 2, "cp": 2}),
        (DENSE, {"tp": 3}),
        (SPARSE, {"ep": 2, "dp_shard": 2}),
    ],
    ids=["tp-fsdp", "pp-cp", "tp-shared-key-heads", "ep"],
)
def test_lora_is_the_same_run_in_any_layout(arch, layout):
    config = tiny_job(arch=arch, lora={"rank": 3, "also_train": ["model.norm"]}, distributed=layout)
    assert_same_run(config, 3 if layout == {"tp": 3} else 2 if "ep" in layout else 4, steps=2)


def test_a_checkpoint_holds_only_what_is_trained(tmp_path):
    lora = {"targets": ["layers.1.*.q_proj"], "also_train": ["model.norm"]}
    train(tiny.job(tmp_path, tiny.save_model(tmp_path / "source"), lora=lora))
    names = {key.split("/")[1] for key in find_checkpoint(tmp_path / "run").tensors if "task/" not in key}
    assert names == {"model.norm.weight", *(f"model.layers.1.self_attn.q_proj.lora_{x}.weight" for x in "AB")}
    assert sum(map(is_adapter, names)) == 2


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_base_that_changed_stops_a_resume_and_an_export(tmp_path, name):
    source = tiny.save_model(tmp_path / "source", name)
    train(tiny.job(tmp_path, source, lora={}, train={"stop_at": 1}))
    tiny.save_model(source, name, seed=1)
    with pytest.raises(InputError, match=r"model\.source"):
        train(tiny.job(tmp_path, source, lora={}))
    with pytest.raises(InputError, match="trained on top of"):
        export_run(tmp_path / "run", tmp_path / "out", merge=True)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"targets": ["query"]}, "matches nothing.*q_proj"),
        ({"targets": ["q_proj", "lm_head"]}, "lm_head, which cannot"),
        ({"also_train": ["embed_token"]}, "did you mean 'embed_tokens'"),
    ],
)
def test_a_pattern_that_would_do_nothing_is_refused(tmp_path, lora, message):
    with pytest.raises(InputError, match=message):
        train(tiny_job(tmp_path, SPARSE | {"tie_word_embeddings": False}, lora=lora))


@pytest.mark.parametrize("kind", ["built in", "Linear", "Conv1D"])
def test_bfloat16_does_not_round_away_a_small_adapter(kind):
    torch.manual_seed(0)
    layer = Conv1D(64, 64) if kind == "Conv1D" else torch.nn.Linear(64, 64)
    add_adapters(torch.nn.Sequential(layer), LoraConfig())
    x, layer = torch.randn(4096, 64).bfloat16(), layer.bfloat16().requires_grad_(False)
    context = LayerContext(Kernels(), Mesh(), TensorParallel(Axis(), False))
    forward = (lambda x: context.product(x, layer, None)) if kind == "built in" else layer
    small = layer.lora_B.weight * 2e-4
    layer.lora_B.weight.zero_()
    before = forward(x).float()
    layer.lora_B.weight.copy_(small)
    change, delta = forward(x).float() - before, layer.added_term(x).float()
    assert ((change * delta).sum() / delta.square().sum()).item() == pytest.approx(1, abs=0.1)
