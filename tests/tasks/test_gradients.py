"""Each post-training task against its definition, gradient by gradient, alone and on eight ranks."""

import math
from typing import NamedTuple

import pytest
import torch

from meshwright.config import DistributedConfig
from meshwright.data.tokenizers.bytes import ByteTokenizer
from meshwright.job.fill import fill_model
from meshwright.job.resolve import resolve
from meshwright.launch.local import launch
from meshwright.parallel.parameters import gradient_of
from meshwright.runtime.session import start_runtime
from meshwright.step.engine import Engine
from meshwright.step.state import whole_weights
from tests.reference import saved_model
from tests.support import DENSE, SPARSE, selected, slow_but, tiny_job, write_rows
from tests.tasks import definitions

SHORT = {"num_hidden_layers": 4}
MODELS = {
    "dense": DENSE | SHORT,
    "other": DENSE | {"num_hidden_layers": 4, "tie_word_embeddings": False, "initializer_range": 0.2},
    "experts": SPARSE | SHORT | {"num_experts": 4},
    # With soft caps, and in Transformers. Its vocabulary is padded, so that tp cuts it elsewhere.
    "gemma": DENSE | SHORT | {"model_type": "gemma2", "vocab_size": 272, "pad_token_id": None},
    "gpt2": {"model_type": "gpt2", "vocab_size": 257, "n_embd": 24, "n_layer": 4, "n_head": 2},
}
LAYOUTS = {
    "alone": {},
    "3d": {"tp": 2, "cp": 2, "pp": 2},
    "zbv": {"tp": 2, "pp": 2, "pp_schedule": "zbv", "pp_split": [0, 2, 1, 1], "loss_parallel": False},
    "fsdp": {"dp_replicate": 2},
    "ep": {"tp": 2, "ep": 4},
}


class Case(NamedTuple):
    task: str
    model: str
    frozen: str | None
    layouts: str
    keys: dict = {}
    lora: dict | None = None


LORA = {"rank": 2, "alpha": 6}
CASES = [
    Case("dpo", "dense", None, "3d fsdp"),
    Case("dpo", "dense", "other", "3d", {"loss": "ipo", "beta": 0.5, "language_weight": 0.3}),
    Case("dpo", "dense", None, "zbv fsdp", {"loss": "hinge", "language_weight": 1}, LORA),
    Case("dpo", "experts", None, "ep", {"beta": 1}, LORA),
    Case("dpo", "gpt2", None, "3d", {}, LORA),
    Case("dpo", "gemma", "dense", "3d"),
    Case("kto", "dense", "other", "3d fsdp", {"desirable_weight": 0.7, "undesirable_weight": 2}),
    Case("kto", "experts", None, "ep"),
    Case("kto", "gpt2", None, "3d", {"beta": 0.5}, LORA),
    Case("reward", "dense", None, "3d fsdp"),
    Case("reward", "other", None, "zbv", {}, LORA),
    Case("reward", "experts", None, "ep"),
    Case("reward", "gemma", None, "3d"),
    Case("reward", "gpt2", None, "fsdp", {}, LORA),
    Case("distill", "dense", "other", "3d zbv", {"temperature": 2, "language_weight": 0.5}),
    Case("distill", "dense", "gemma", "3d fsdp", {"divergence": "reverse"}, LORA),
    Case("distill", "gemma", "experts", "ep", {"divergence": "jsd", "temperature": 0.7}),
    Case("distill", "experts", "dense", "ep"),
    # An adapter on the output layer makes the model compute its own logits.
    Case("distill", "gemma", "dense", "", {"divergence": "jsd"}, LORA | {"targets": ["lm_head", "q_proj"]}),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, arch in MODELS.items():
        saved_model(folder / name, arch)
        ByteTokenizer().save(folder / name)
    for task in definitions.LOSSES:
        write_rows(folder / f"{task}.jsonl", definitions.rows_for(task))
    return folder


def job_for(case, folder):
    frozen = (
        {"teacher" if case.task == "distill" else "reference": str(folder / case.frozen)}
        if case.frozen
        else {}
    )
    return tiny_job(
        model={"source": str(folder / case.model), "config": {}, "balancing": "none"},
        data={"train": str(folder / f"{case.task}.jsonl"), "eval": None, "shuffle": False, "pack": False},
        task={"name": case.task, **frozen, **case.keys},
        **({"lora": case.lora} if case.lora else {}),
    )


def first_step(config, runtime):
    """The loss, this rank's parts of the gradients, and the whole weights."""
    engine = Engine(
        resolve(config.model_copy(update={"distributed": runtime.layout}), runtime.world_size), runtime
    )
    fill_model(engine.model, 0, runtime, live_adapters=True)
    engine.passes.fill()
    totals = engine.compute_gradients(next(engine.batches(1)))
    parts = [(s.name, s.box.slices, gradient_of(s) * totals.scale) for s in engine.model.weights.trainable]
    return totals.on_host.loss, parts, whole_weights(engine.model, runtime)


def run_cases(folder, layouts, chosen):
    results = {}
    with start_runtime(DistributedConfig(device="cpu", timeout_sec=120)):
        for name in layouts:
            with start_runtime(DistributedConfig(device="cpu", timeout_sec=120, **LAYOUTS[name])) as runtime:
                for index, case in ((index, CASES[index]) for index in chosen):
                    if name in ("alone", *case.layouts.split()):
                        loss, parts, weights = first_step(job_for(case, folder), runtime)
                        results[index, name] = loss, parts, weights if name == "alone" else None
    return results


@pytest.fixture(scope="module")
def ranks(folder, request):
    chosen = selected(request, "index")
    return [run_cases(folder, ["alone"], chosen), *launch(run_cases, 8, folder, list(LAYOUTS)[1:], chosen)]


@pytest.mark.parametrize(
    "index",
    slow_but(range(len(CASES)), 0, 4, 7, 9, 15),
    ids=[f"{c.task}-{c.model}-{c.layouts}" for c in CASES],
)
def test_the_loss_and_every_gradient_are_those_of_the_definition(folder, ranks, index):
    case = CASES[index]
    leaves = {name: weight.requires_grad_() for name, weight in ranks[0][index, "alone"][2].items()}
    if case.model in ("gemma", "gpt2"):
        leaves.pop("lm_head.weight", None)  # It is tied.
    model = definitions.load(folder / case.model, scores=case.task == "reward")
    if "lm_head.lora_A.weight" in leaves:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        leaves["lm_head.weight"] = model.lm_head.weight
    trained = definitions.with_weights(model, leaves, scale=3)
    frozen = definitions.load(folder / (case.frozen or case.model))
    expected = definitions.LOSSES[case.task](trained, frozen, definitions.rows_for(case.task), **case.keys)
    expected.backward()
    results = [(key[1], *found) for rank in ranks for key, found in rank.items() if key[0] == index]
    assert len(results) == 1 + 8 * len(case.layouts.split())
    whole = math.hypot(*(leaves[name].grad.norm() for name, _, _ in results[0][2]))
    for layout, loss, parts, _ in results:
        assert loss == pytest.approx(expected.item(), rel=1e-5), layout
        for name, box, gradient in parts:
            error = (gradient - leaves[name].grad[box]).norm()
            assert error <= 1e-4 * leaves[name].grad.norm() + 1e-7 * whole, (layout, name)
    if not (case.frozen or case.lora) and case.task in ("dpo", "kto"):
        exact = math.log(2) if case.task == "dpo" else 0.5
        assert [loss for _, loss, _, _ in results] == pytest.approx([exact] * len(results), abs=1e-7)


def test_a_case_of_kto_has_an_estimate_above_zero(folder):
    """Or the clamp would hide the mean over the global batch."""
    model, frozen = (definitions.load(folder / name) for name in ("dense", "other"))
    assert definitions.kl_estimate(model, frozen, definitions.rows_for("kto")) > 0.1
