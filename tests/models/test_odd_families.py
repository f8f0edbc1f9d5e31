"""Models that were silently wrong or wrongly refused in one process, and the balancing of experts."""

import functools
import json

import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from meshwright.checkpoint.store import find_checkpoint
from meshwright.config import DistributedConfig
from meshwright.errors import InputError
from meshwright.job.fill import fill_model
from meshwright.job.resolve import resolve
from meshwright.models.transformers.config import known_keys, transformers_config
from meshwright.models.transformers.norms import LeanNorm, use_lean_norms
from meshwright.runtime.session import alone_on_cpu
from meshwright.step.engine import Engine
from meshwright.train.trainer import Trainer
from tests.census import judge
from tests.census.configs import tiny_keys
from tests.support import curve, train

SHORT = {"num_hidden_layers": 2}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48, "factor": 2.0}
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}


def new_model(tmp_path, keys):
    known = known_keys(transformers_config(keys))
    chosen = {key: value for key, value in keys.items() if key in known}
    return judge.job(tmp_path, "none", model={"source": None, "config": chosen})


def source_of(tmp_path, name, **changes):
    return judge.save_source(tmp_path / "source", tiny_keys(name, **changes))


@pytest.mark.parametrize(
    ("name", "changes", "packs"),
    [
        ("roberta", SHORT, False),
        ("phi3", SHORT | {"rope_parameters": LONG_ROPE | {"original_max_position_embeddings": 9}}, True),
        ("llama", SHORT | {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 9}, True),
        ("llama4_text", {"attn_scale": 1.0}, False),
        ("apertus", SHORT, True),
    ],
)
def test_each_document_gets_what_it_gets_alone(tmp_path, name, changes, packs):
    source = source_of(tmp_path, name, **changes)

    def gradients_of(seed):
        return judge.plain_gradients(source, seed)

    assert judge.judge(tmp_path, source, alone_on_cpu(), gradients_of) == ("right", "")
    assert resolve(judge.job(tmp_path / "run", source), 1).config.data.pack == packs


def test_a_threshold_that_only_the_real_rows_reach_is_seen(tmp_path):
    """Llama 4 takes its attention's temperature from the place in the row, past `floor_scale`."""
    keys = tiny_keys("llama4_text") | {"floor_scale": 500, "attention_chunk_size": 8192}
    config = new_model(tmp_path, keys | {"max_position_embeddings": 1000})
    assert not resolve(config.replace(data={"seq_len": 1000}), 1).config.data.pack
    assert resolve(config.replace(data={"seq_len": 400}), 1).config.data.pack


@pytest.mark.parametrize(
    ("name", "layout", "cause"),
    [
        ("cpmant", {}, "see later ones"),
        ("prophetnet", {}, "other logits in a padded batch"),
        ("bloom", {"cp": 2}, "cp=2 .* computes attention or its mask by itself"),
        ("zamba2", {"pp": 2}, "pp=2 .* blocks share weights"),
        ("gpt_oss", {"ep": 3}, "ep=3 .* 8 experts divide only by 1, 2, 4 or 8"),
    ],
)
def test_what_would_be_wrong_is_refused_before_any_rank_starts(tmp_path, name, layout, cause):
    config = judge.job(tmp_path, source_of(tmp_path, name), distributed=layout)
    with pytest.raises(InputError, match=cause):
        resolve(config, max(layout.values(), default=1))


def test_the_log_says_where_a_dimension_saves_little(tmp_path):
    language = resolve(judge.job(tmp_path, source_of(tmp_path, "qwen3_5_text")), 1).language
    gathers, recurs = language.notes(DistributedConfig(tp=2, cp=2))
    assert "linear_attn.in_proj_qkv" in gathers and "linear_attn on whole documents" in recurs
    assert not language.notes(DistributedConfig(pp=2))


def test_the_auxiliary_loss_is_transformers_own_for_each_layer_and_row(tmp_path):
    from transformers.models.olmoe.modeling_olmoe import load_balancing_loss_func

    source = source_of(tmp_path, "olmoe", **SHORT, router_aux_loss_coef=0.5, output_router_logits=True)
    config = judge.job(tmp_path / "run", source, model={"balancing": "aux_loss"}, data={"pack": False})
    model, aux = judge.load_plain(source), 0
    for ids in judge.documents():
        layers = model(torch.tensor([ids])).router_logits
        aux += (
            (len(ids) - 1) * sum(load_balancing_loss_func((logits,), 8, 2) for logits in layers) / len(layers)
        )
    aux = 0.5 * aux / sum(length - 1 for length in judge.LENGTHS)
    (aux + judge.plain_loss(model)).backward()
    (line,) = train(config)
    assert line["aux_loss"] == pytest.approx(aux.item(), rel=1e-5)
    norm = torch.stack([weight.grad.norm() for weight in model.parameters()]).norm()
    assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)


@pytest.mark.parametrize("name", ["glm4_moe", "ernie4_5_moe"])
def test_the_familys_own_bias_moves_against_the_load(tmp_path, name):
    source = source_of(tmp_path, name, **SHORT)
    model, choices = judge.load_plain(source), []
    model.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, inputs: choices.append(inputs[1]))
    judge.plain_loss(model)
    load = torch.cat(choices).flatten().bincount(minlength=8).float()
    ((key, before),) = [item for item in model.state_dict().items() if "correction_bias" in item[0]]
    (line,) = train(
        judge.job(tmp_path / "run", source, model={"balancing": "bias", "balancing_bias_rate": 0.1})
    )
    moved = find_checkpoint(tmp_path / "run").read(f"model/{key}") - before
    torch.testing.assert_close(moved.flatten(), 0.1 * (load.mean() - load).sign())
    assert line["experts/max_load"] == pytest.approx((load.max() / load.mean()).item())


def test_a_bias_is_refused_where_there_is_none_or_an_adapter_would_lose_it(tmp_path):
    config = judge.job(tmp_path / "run", source_of(tmp_path, "olmoe", **SHORT), model={"balancing": "bias"})
    with pytest.raises(InputError, match="balancing bias of its own"):
        Trainer(config)
    source = source_of(tmp_path / "other", "glm4_moe", **SHORT)
    config = config.replace(model={"source": str(source)}, lora={}, export={"dir": str(tmp_path / "out")})
    with pytest.raises(InputError, match="cannot hold the experts' balancing bias"):
        Trainer(config).fit()


def test_a_run_that_began_without_balancing_or_packing_goes_on_so(tmp_path):
    source = source_of(tmp_path, "olmoe", **SHORT)
    begun = functools.partial(
        judge.job, source=source, train={"epochs": 3}, data={"pack": False, "overlong": "split"}
    )
    expected = train(begun(tmp_path / "whole"))
    for stop in (1, 2, 3):
        config = begun(tmp_path / "run").replace(train={"stop_at": stop})
        defaults = {"model": {"balancing": "aux_loss"}, "data": {"pack": True, "overlong": "truncate"}}
        found = train(config if stop == 1 else config.replace(**defaults))
    assert curve(found) == curve(expected) and "aux_loss" not in json.dumps(found)


def test_float8_reaches_the_blocks_and_stays_near_float32(tmp_path):
    pytest.importorskip("torchao")
    source = source_of(tmp_path, "olmo2", **SHORT)
    exact, rounded = (
        train(judge.job(tmp_path / str(recipe), source, train={"float8": recipe}))[0]["loss"]
        for recipe in (None, "rowwise")
    )
    assert 1e-6 < abs(rounded / exact - 1) < 2e-2


@pytest.mark.parametrize(
    ("name", "in_source", "in_job", "expected"),
    [
        ("gpt_oss", {"router_aux_loss_coef": 0.9}, {}, 0.001),
        ("gpt_oss", {"router_aux_loss_coef": 0.9}, {"router_aux_loss_coef": 0.9}, 0.9),
        ("jetmoe", {"aux_loss_coef": 0.02}, {}, 0.02),
    ],
)
def test_a_large_coefficient_counts_only_if_it_is_asked_for(tmp_path, name, in_source, in_job, expected):
    source = source_of(tmp_path, name, **in_source)
    config = judge.job(tmp_path, source, model={"balancing": "aux_loss", "config": in_job})
    assert resolve(config, 1).language.balancing.aux_loss_coef == expected


def test_generating_and_recomputing_leave_nothing_behind(tmp_path):
    sections = {"model": {"balancing": "aux_loss"}, "train": {"recompute": "full"}}
    config = judge.job(tmp_path, source_of(tmp_path, "olmoe", **SHORT), **sections)
    engine = Engine(resolve(config, 1), runtime := alone_on_cpu())
    fill_model(engine.model, 0, runtime)
    (batch,), stage = engine.batches(1), engine.model.stages[0]
    before = engine.compute_gradients(batch).on_host.loss
    assert not stage.calls.current.scores
    with torch.no_grad():
        stage.next_logits(torch.tensor([11, 12]), [])
    assert engine.compute_gradients(batch).on_host.loss == before


def test_evaluating_a_deep_rwkv_does_not_rescale_its_weights(tmp_path):
    source = source_of(tmp_path, "rwkv", rescale_every=2)
    train(judge.job(tmp_path / "run", source, optimizer={"lr": 0}))
    name = "rwkv.blocks.3.attention.output.weight"
    stored = find_checkpoint(tmp_path / "run").read(f"model/{name}")
    assert torch.equal(stored, judge.load_plain(source).get_parameter(name))


def test_robertas_limit_leaves_room_for_the_padding_id(tmp_path):
    config = judge.job(tmp_path, source_of(tmp_path, "roberta", **SHORT), data={"seq_len": 31})
    with pytest.raises(InputError, match="the model's 30 positions"):
        resolve(config, 1)


def test_dropout_never_meets_uneven_shares(tmp_path):
    """The ranks would draw different counts of numbers, and then different masks for what they all hold."""
    keys = tiny_keys("xglm", **SHORT) | {"activation_dropout": 0.1}
    for width, is_gathered in ((96, False), (97, True)):
        config = new_model(tmp_path, keys | {"ffn_dim": width})
        (note,) = resolve(config, 1).language.notes(DistributedConfig(tp=2))
        assert ("fc2" in note) == is_gathered


class GroupedRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * torch.rms_norm(
            x.unflatten(-1, (2, -1)), [4], None, self.variance_epsilon
        ).flatten(-2)


@pytest.mark.parametrize(
    ("kind", "is_lean"), [(LlamaRMSNorm, True), (Gemma3RMSNorm, True), (GroupedRMSNorm, False)]
)
def test_only_the_usual_norms_get_the_lean_kernel(kind, is_lean):
    torch.manual_seed(0)
    norm, x = kind(8, eps=0.1), torch.randn(2, 3, 8, requires_grad=True)
    torch.nn.init.normal_(norm.weight)
    expected = torch.autograd.grad(norm(x).sin().sum(), [x, norm.weight])
    use_lean_norms(norm)
    assert isinstance(norm, LeanNorm) == is_lean
    torch.testing.assert_close(torch.autograd.grad(norm(x).sin().sum(), [x, norm.weight]), expected)
