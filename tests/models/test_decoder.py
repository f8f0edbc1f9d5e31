import threading

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from meshwright import LanguageTask, Trainer
from meshwright.job.build import build_model
from meshwright.job.fill import fill_model
from meshwright.job.resolve import resolve
from meshwright.models.language.stream import Stream
from meshwright.runtime.session import start_runtime
from tests.reference import plain_training, row_loss, saved_model
from tests.support import DENSE, SPARSE, curve, stored_tensors, tiny_job, train, uneven_rows, write_rows

MIXTRAL = DENSE | {"model_type": "mixtral", "num_local_experts": 4, "tie_word_embeddings": False}
BIASED = DENSE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False, "pad_token_id": 3}


def from_source(tmp_path, rows, size, steps, **model):
    return tiny_job(
        tmp_path / "run",
        arch={},
        model={"source": str(tmp_path / "source"), **model},
        data={
            "train": write_rows(tmp_path / "rows.jsonl", rows),
            "eval": None,
            "pack": False,
            "shuffle": False,
        },
        train={"global_batch_size": size, "steps": steps},
        schedule={"name": "constant", "warmup_steps": 0},
    )


def supervised_rows(count):
    return [row for row in uneven_rows(2 * count) if set(row["labels"][1:]) != {-100}][:count]


@pytest.mark.parametrize(
    "arch", [DENSE, BIASED, SPARSE, MIXTRAL], ids=["tied", "biased", "qwen3_moe", "mixtral"]
)
def test_ten_steps_on_uneven_rows_match_transformers_and_adamw(tmp_path, arch):
    reference, rows = saved_model(tmp_path / "source", arch), supervised_rows(50)
    balancing = {"balancing": "none"} if arch["model_type"] != "llama" else {}
    lines = train(from_source(tmp_path, rows, 5, 10, **balancing))
    expected = plain_training(reference, [rows[i : i + 5] for i in range(0, 50, 5)], lr=1e-3, max_norm=0.5)
    assert min(expected[1::2]) > 0.5  # Clipping is active.
    assert curve(lines) == pytest.approx(expected, rel=1e-4)


def test_the_auxiliary_loss_is_transformers_on_each_sequence_alone(tmp_path):
    arch = MIXTRAL | {"num_hidden_layers": 2, "router_aux_loss_coef": 0.5}
    reference, rows = saved_model(tmp_path / "source", arch), supervised_rows(15)

    def with_aux(model, row):
        loss, tokens, outputs = row_loss(model, row, output_router_logits=True)
        by_layer = [load_balancing_loss_func((logits,), 4, 2) for logits in outputs.router_logits]
        return loss + 0.5 * tokens * sum(by_layer) / 2, tokens, outputs

    lines = train(from_source(tmp_path, rows, 5, 3))
    expected = plain_training(reference, [rows[:5], rows[5:10], rows[10:]], 1e-3, 0.5, with_aux)
    assert [
        x for line in lines for x in (line["loss"] + line["aux_loss"], line["grad_norm"])
    ] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_load_and_bias_count_each_real_token_once(tmp_path, recompute):
    reference, rows = saved_model(tmp_path / "source", MIXTRAL), supervised_rows(5)
    routed = [row_loss(reference, row, output_router_logits=True)[2].router_logits for row in rows]
    choices = [torch.cat(layer).topk(2).indices.flatten() for layer in zip(*routed, strict=True)]
    load = torch.stack([layer.bincount(minlength=4) for layer in choices]).float()

    config = from_source(tmp_path, rows, 5, 1, balancing="bias").replace(train={"recompute": recompute})
    (line,) = train(config)
    assert line["experts/max_load"] == pytest.approx((load / load.mean(1, keepdim=True)).max().item())
    stored = stored_tensors(config.run.dir)
    biases = torch.stack(
        [stored[f"model/model.layers.{layer}.mlp.gate.balancing_bias"] for layer in range(5)]
    )
    torch.testing.assert_close(biases, 1e-3 * (load.mean(1, keepdim=True) - load).sign())


@pytest.fixture
def pair(tmp_path):
    reference, config = (
        saved_model(tmp_path / "source", DENSE),
        from_source(tmp_path, supervised_rows(2), 1, 1),
    )
    with start_runtime(config) as runtime:
        model = build_model(resolve(config, 1), runtime)
        fill_model(model, 0, runtime)
        yield model.stages[0], reference


@torch.no_grad()
def test_the_key_value_cache_gives_the_logits_of_a_whole_pass(pair):
    decoder, reference = pair
    ids, cache = torch.arange(20, 40), []
    found = [decoder.next_logits(part, cache) for part in (ids[:3], *ids[3:].split(1))]
    torch.testing.assert_close(torch.stack(found), reference(ids[None]).logits[0, 2:], rtol=1e-4, atol=1e-5)


class Masking(LanguageTask):
    """Changes the batch in place, after the prefetch thread has seen it."""

    def before_batch(self, batch, context):
        context.host["targets"][:, ::2] = -100


@pytest.mark.parametrize(("task", "in_the_step"), [(LanguageTask, 0), (Masking, 4)])
def test_token_indices_come_from_the_prefetch_thread_unless_the_task_changes_the_rows(
    tmp_path, monkeypatch, task, in_the_step
):
    threads, make = [], Stream.__init__

    def noting(stream, *arguments, **keywords):
        threads.append(threading.current_thread() is threading.main_thread())
        make(stream, *arguments, **keywords)

    monkeypatch.setattr(Stream, "__init__", noting)
    Trainer(tiny_job(tmp_path, data={"eval": None}, train={"steps": 1}), task=task).fit()
    assert (threads.count(False), threads.count(True)) == (4, in_the_step)  # Four micro-batches.
