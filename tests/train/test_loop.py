import json
from pathlib import Path

import pytest

from meshwright.errors import InputError
from tests.reference import row_loss, saved_model
from tests.support import DENSE, curve, tiny_job, train, uneven_rows, write_rows


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, {}),
        (3, {}),
        (4, {"tp": 2, "cp": 2}),
        *((2, {"pp": 2, "pp_schedule": s}) for s in ("gpipe", "interleaved_1f1b", "interleaved_zero_bubble")),
        *((4, {"pp": 2, "pp_schedule": s}) for s in ("1f1b", "zbv")),
    ],
    ids=str,
)
def test_evaluation_counts_every_token_once_and_disturbs_nothing(tmp_path, ranks, layout):
    reference = saved_model(tmp_path / "source", DENSE)
    config = tiny_job(
        tmp_path / "run", {}, model={"source": str(tmp_path / "source")}, train={"steps": 3, "eval_every": 1}
    )
    rows = map(json.loads, Path(config.data.eval).read_text().splitlines())
    sums, counts, _ = zip(*(row_loss(reference, row) for row in rows), strict=True)
    spread = config.replace(distributed=layout)
    with_rate_zero = spread.replace(
        run={"dir": str(tmp_path / "still")}, optimizer={"lr": 0}, train={"steps": 1}
    )
    (line,) = train(with_rate_zero, ranks)
    assert line["eval/loss"] == pytest.approx((sum(sums) / sum(counts)).item(), rel=1e-5)
    alone = train(config.replace(run={"dir": str(tmp_path / "alone")}, data={"eval": None}))
    assert curve(train(spread, ranks)) == pytest.approx(curve(alone), rel=1e-4)


@pytest.mark.parametrize("rows", [1, 3, 100])
def test_the_micro_batch_size_does_not_change_the_run(tmp_path, rows):
    expected = train(tiny_job(tmp_path / "a"))
    assert curve(train(tiny_job(tmp_path / "b", train={"micro_batch_size": rows}))) == pytest.approx(
        curve(expected), rel=1e-4
    )


def test_an_epoch_takes_each_row_once_and_counts_tokens_without_padding(tmp_path):
    rows = [{"input_ids": row["input_ids"]} for row in uneven_rows(17)]
    data = {"train": write_rows(tmp_path / "rows.jsonl", rows), "pack": False}
    lines = train(tiny_job(tmp_path / "run", data=data, train={"steps": None, "epochs": 1}))
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert lines[-1]["tokens"] == sum(len(row["input_ids"]) for row in rows)
    assert {"loss", "grad_norm", "lr", "tokens_per_s", "mfu", "eval/loss"} <= lines[-1].keys()
    assert "eval/loss" not in lines[0]


def test_a_length_in_tokens_is_rounded_up_to_steps(tmp_path):
    data = {"train": write_rows(tmp_path / "rows.jsonl", [{"input_ids": list(range(10))}] * 9), "pack": False}
    lines = train(tiny_job(tmp_path / "run", data=data, train={"steps": None, "tokens": 141}))
    assert curve(lines, "tokens") == [70, 140, 210]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": {"config": DENSE | {"hiden_size": 3}}}, "did you mean hidden_size"),
        ({"model": {"config": DENSE | {"vocab_size": 100}}}, "token id 256"),
        ({"model": {"config": {}}}, "no model"),
        ({"model": {"freeze": ["embed_token"]}}, "did you mean 'embed_tokens'"),
        ({"model": {"freeze": ["*"]}}, "nothing to train"),
        ({"data": {"train": None, "eval": None}}, "data.train is required"),
    ],
)
def test_a_job_that_cannot_run_is_refused_by_cause(tmp_path, sections, message):
    with pytest.raises(InputError, match=message):
        train(tiny_job(tmp_path, **sections))
