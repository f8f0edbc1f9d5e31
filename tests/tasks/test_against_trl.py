"""DPO, KTO and the reward model beside TRL, which gets all rows as one micro-batch."""

import pytest
import torch

from meshwright import Trainer
from meshwright.data.tokenizers.bytes import ByteTokenizer
from meshwright.parallel.parameters import gradient_of
from tests.reference import saved_model
from tests.support import DENSE, tiny_job, write_rows
from tests.tasks import definitions

ANSWERS = [(" four", " five"), (" yes, it is", " no"), (" blue", " a dull grey"), (" Paris", " Lyon")]
PAIRS = [{"prompt": "Q" * (n + 2) + "?", "chosen": c, "rejected": r} for n, (c, r) in enumerate(ANSWERS)]
LABELLED = [{"prompt": p["prompt"], "completion": p["chosen"], "label": n != 1} for n, p in enumerate(PAIRS)]


@pytest.mark.parametrize(
    ("task", "ours", "theirs"),
    [
        ("dpo", {}, {}),
        ("dpo", {"loss": "ipo", "beta": 0.3}, {"loss_type": ["ipo"], "beta": 0.3}),
        (
            "dpo",
            {"loss": "hinge", "language_weight": 0.5},
            {"loss_type": ["hinge", "sft"], "loss_weights": [1, 0.5]},
        ),
        ("kto", {"undesirable_weight": 3.0}, {"undesirable_weight": 3.0}),
        ("reward", {}, {}),
    ],
)
def test_the_loss_and_the_gradients_are_those_of_trl(tmp_path, monkeypatch, task, ours, theirs):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    import datasets
    import transformers
    import trl

    for name, scale in (("model", 0.1), ("reference", 0.3)):
        saved_model(tmp_path / name, DENSE | {"num_hidden_layers": 2, "initializer_range": scale})
        ByteTokenizer()._with_template("").with_distinct_padding().save(tmp_path / name)
    rows = (
        LABELLED if task == "kto" else [row | {"margin": 0.3} for row in PAIRS] if task == "reward" else PAIRS
    )
    config = tiny_job(
        tmp_path / "run",
        model={"source": str(tmp_path / "model"), "config": {}},
        data={"train": write_rows(tmp_path / "rows.jsonl", rows), "eval": None, "shuffle": False},
        task={"name": task, **ours}
        | ({} if task == "reward" else {"reference": str(tmp_path / "reference")}),
        train={"global_batch_size": len(rows)},
    )
    with Trainer(config) as trainer:
        engine, weights = trainer._ready(), trainer.state_dict()
        totals = engine.compute_gradients(next(engine.batches(1)))
        gradients = {
            shard.name: gradient_of(shard) * totals.scale for shard in engine.model.weights.trainable
        }

    model = definitions.load(tmp_path / "model", scores=task == "reward")
    model.load_state_dict(weights, strict=False)
    name = {"dpo": "DPO", "kto": "KTO", "reward": "Reward"}[task]
    arguments = getattr(trl, f"{name}Config")(
        output_dir=str(tmp_path / "trl"),
        per_device_train_batch_size=len(rows),
        **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []},
        **theirs,
    )
    # Its KTO shuffles the rows, and then takes the answer of the row before and not after.
    order = datasets.Dataset.from_dict({"row": range(len(rows))}).shuffle(seed=arguments.seed)["row"]
    rows = [row for _, row in sorted(zip(order, reversed(rows), strict=True))]
    peer = getattr(trl, f"{name}Trainer")(
        model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(tmp_path / "model"),
        **({} if task == "reward" else {"ref_model": definitions.load(tmp_path / "reference")}),
    )
    loss = peer.compute_loss(model, next(iter(peer.get_train_dataloader())))
    loss.backward()
    assert totals.on_host.loss == pytest.approx(loss.item(), rel=1e-5)
    for name, weight in model.named_parameters():
        assert torch.dist(gradients[name], weight.grad) <= 1e-4 * weight.grad.norm(), name
