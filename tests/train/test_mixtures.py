"""Each source's figures, and weights and batch sizes that change during a run."""

import pytest

from meshwright.errors import InputError
from tests.support import curve, tiny_job, train, uneven_rows, write_rows

NAMES = ("a.jsonl", "b.jsonl")
TOKENS = [f"sources/{name}/tokens" for name in NAMES]


def mixture(folder, weights=(1, 1), rows=None, **sections):
    """Without `rows`, each sequence has 29 tokens."""
    folder.mkdir(exist_ok=True)
    rows = rows or [
        [{"input_ids": [(n + t * k) % 257 for t in range(29)]} for n in range(60)] for k in (1, 5)
    ]
    files = [folder / name for name in NAMES]
    paths = [
        str(file) if file.exists() else write_rows(file, own) for file, own in zip(files, rows, strict=True)
    ]
    sources = [{"path": path, "weight": weight} for path, weight in zip(paths, weights, strict=True)]
    return tiny_job(folder / "run", data={"train": sources, "eval": None}).replace(**sections)


@pytest.mark.parametrize(
    ("nproc", "layout", "model"),
    [(1, {}, "auto"), (1, {}, "transformers"), (4, {"tp": 2, "cp": 2}, "auto"), (4, {"pp": 2}, "auto")],
)
def test_each_sources_loss_is_that_of_the_source_alone(tmp_path, nproc, layout, model):
    config = mixture(
        tmp_path,
        rows=[uneven_rows(60, seed=seed) for seed in (3, 4)],
        model={"implementation": model},
        data={"eval_fraction": 0.2, "shuffle": False},
        train={"steps": 1, "global_batch_size": 6, "eval_at_start": True},
    )
    baseline, first = train(config.replace(distributed=layout), nproc)
    for name, source in zip(NAMES, config.data.train, strict=True):
        alone = config.replace(
            run={"dir": f"{tmp_path}/{name} alone"},
            data={"train": source.path},
            train={"global_batch_size": 3},
        )
        held_out, expected = train(alone)
        assert first[f"sources/{name}/tokens"] == expected["tokens"]
        assert first[f"sources/{name}/loss"] == pytest.approx(expected["loss"], rel=1e-5)
        assert baseline[f"eval/sources/{name}/loss"] == pytest.approx(held_out["eval/loss"], rel=1e-5)


def test_new_weights_hold_from_their_step_on_a_resume_as_in_a_phase(tmp_path):
    size = {"global_batch_size": 10}
    train(mixture(tmp_path, (9, 1), train=size | {"stop_at": 5}))
    changed = mixture(tmp_path, (1, 1), train=size, checkpoint={"allow_changes": True})
    train(changed.replace(train={"stop_at": 7}))
    resumed = train(changed)
    assert curve(resumed, *TOKENS) == [9 * 29, 29] * 5 + [5 * 29, 5 * 29] * 5
    phased = mixture(tmp_path / "phased", (9, 1), train=size | {"phases": [{"step": 6, "weights": [1, 1]}]})
    assert curve(train(phased)) == curve(resumed)


def test_a_scheduled_batch_size_holds_across_layouts_and_sets_the_length(tmp_path):
    phases = [{"step": 3, "global_batch_size": 12}, {"step": 5, "weights": [0, 1], "global_batch_size": 40}]
    settings = {"steps": None, "epochs": 1, "global_batch_size": 2, "micro_batch_size": 8, "phases": phases}
    lines = train(mixture(tmp_path / "alone", train=settings))
    assert [tokens // 29 for tokens in curve(lines, *TOKENS)] == [1, 1] * 2 + [6, 6] * 2 + [0, 40] * 2 + [
        0,
        12,
    ]
    config = mixture(tmp_path, train=settings)
    train(config.replace(train={"stop_at": 5}, distributed={"pp": 2}), 2)
    assert curve(train(config)) == pytest.approx(curve(lines), rel=1e-4)


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ([{"step": 2, "weights": [1]}], "a weight for each of the 2 sources"),
        ([{"step": 11, "global_batch_size": 2}], "beyond the run's 10 steps"),
        ([{"step": 2, "weights": [0, 0]}], "at least one weight"),
        ([{"step": 2, "global_batch_size": 2}] * 2, "must rise"),
    ],
)
def test_phases_that_cannot_hold_are_refused(tmp_path, phases, message):
    with pytest.raises(InputError, match=message):
        train(mixture(tmp_path, train={"phases": phases}))
