import json
import shutil

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import save_file

from meshwright.errors import InputError
from meshwright.runtime.fit import check_fit
from meshwright.runtime.shards import Shard
from meshwright.weights.load import fill
from meshwright.weights.mappers import Rename
from meshwright.weights.source import open_source

WEIGHT = torch.arange(12.0).view(4, 3)


def make_model(folder, **tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    if tensors:
        save_file(tensors, folder / "model.safetensors")
    return str(folder)


def test_a_shard_gets_its_box_in_its_own_dtype(tmp_path):
    source = open_source(make_model(tmp_path, old=WEIGHT.bfloat16(), elsewhere=torch.ones(2)))
    shard, head = Shard("new", (4, 3), (2, 1), torch.zeros(2, 2)), Shard("head", (1,), (0,), torch.zeros(1))
    shapes = {"new": (4, 3), "elsewhere": (2,), "head": (1,)}
    loaded = fill([shard, head], check_fit("it", Rename("old", "new")(source.tensors()), shapes, ["head"]))
    assert loaded == {"new"}
    assert torch.equal(shard.local, WEIGHT[2:, 1:])


def test_missing_extra_and_misshapen_keys_are_listed_together(tmp_path):
    source = open_source(make_model(tmp_path, bent=WEIGHT, spare=torch.ones(1)))
    with pytest.raises(InputError) as error:
        check_fit(source.name, source.tensors(), {"bent": (3, 4), "lost": (1,)})
    assert str(error.value).splitlines()[1:] == [
        "  missing: lost",
        "  not in the model: spare",
        "  misshapen: bent is [4, 3] for the model's [3, 4]",
    ]


def test_identity_survives_a_copy_and_follows_the_weights(tmp_path):
    first = open_source(make_model(tmp_path / "a", w=WEIGHT))
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    assert open_source(str(tmp_path / "b")).identity == first.identity
    assert open_source(make_model(tmp_path / "b", w=WEIGHT.clamp(max=10))).identity != first.identity


def test_a_cached_hub_model_is_pinned_and_read_offline(tmp_path, monkeypatch):
    commit, cached = "a" * 40, tmp_path / "models--team--tiny"
    make_model(cached / "snapshots" / commit, w=WEIGHT)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    source = open_source("team/tiny")
    assert (source.revision, source.identity) == (commit, f"team/tiny@{commit}")
    assert torch.equal(source.tensors()["w"].whole(), WEIGHT)
    assert not source.has_tokenizer
    with pytest.raises(InputError, match="neither cached"):
        open_source("team/other")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("pytorch_model.bin", "", "pickled"),
        ("notes.txt", "", "has no model.safetensors"),
        ("model.safetensors", "version https://git-lfs", "not a whole safetensors file"),
        ("model.safetensors.index.json", {"weight_map": {"w": "../w.safetensors"}}, "its own folder"),
        ("model.safetensors.index.json", {"weight_map": {"w": "w.safetensors"}}, "lacks w.safetensors"),
        ("model.safetensors.index.json", {}, "no weight_map"),
        ("config.json", "{", "cannot be read as JSON"),
    ],
)
def test_an_unusable_folder_is_refused_by_cause(tmp_path, name, text, message):
    folder = make_model(tmp_path)
    (tmp_path / name).write_text(text if isinstance(text, str) else json.dumps(text))
    with pytest.raises(InputError, match=message):
        open_source(folder).tensors()


def test_a_path_that_is_no_model_folder_is_not_taken_for_a_hub_id(tmp_path):
    make_model(tmp_path / "model")
    for path, message in [
        ("absent", "no such folder"),
        ("model/config.json", "is a file"),
        (".", "no config"),
    ]:
        with pytest.raises(InputError, match=message):
            open_source(str(tmp_path / path))
