import json
import shutil
import zlib

import pytest
import torch
from safetensors.torch import load_file

from meshwright.checkpoint.store import find_checkpoint, open_checkpoint
from meshwright.checkpoint.writing import write_checkpoint
from meshwright.config import DistributedConfig
from meshwright.errors import InputError, RunError
from meshwright.launch.local import launch
from meshwright.runtime.session import start_runtime
from meshwright.runtime.shards import Box, Shard
from tests.support import run_command

GRID = torch.arange(35.0).view(5, 7)
CPU = DistributedConfig(device="cpu")


whole = Shard.whole


def write(folder, *shards, step=1):
    with start_runtime(CPU) as runtime:
        write_checkpoint(folder, shards or [whole("grid", GRID)], {"step": step}, runtime)
    return folder


def write_in_quarters(folder):
    with start_runtime(CPU) as runtime:
        rank = runtime.rank
        box = Box((3 * (rank // 2), 4 * (rank % 2)), (3 - rank // 2, 4 - rank % 2))
        shards = [
            Shard("grid", (5, 7), box.start, GRID[box.slices]),
            Shard("grid", (5, 7), box.start, -GRID[box.slices], owner=False),
            Shard("short", (1,), (min(rank, 1),), torch.ones(int(rank == 0), dtype=torch.bfloat16)),
            whole("count", torch.tensor(2**40 + rank), owner=rank == 2),
            whole("nothing", torch.ones(0, 3)),
        ]
        write_checkpoint(folder, shards, {"step": 1, "from": rank}, runtime)


def rewrite_manifest(folder, change):
    """A change with a checksum that fits it."""
    body = json.loads((folder / "manifest.json").read_text())
    del body["crc32"]
    change(body)
    body["crc32"] = zlib.crc32(json.dumps(body, separators=(",", ":")).encode())
    (folder / "manifest.json").write_text(json.dumps(body))


def test_boxes_from_four_ranks_are_read_in_any_other_cut(tmp_path):
    launch(write_in_quarters, 4, tmp_path / "saved")
    checkpoint = find_checkpoint(tmp_path / "saved")
    assert checkpoint.state == {"step": 1, "from": 0}
    assert torch.equal(checkpoint.read("grid"), GRID)
    assert checkpoint.read("count").item() == 2**40 + 2
    assert checkpoint.read("short").dtype == torch.bfloat16
    assert checkpoint.read("nothing").shape == (0, 3)
    middle = Shard("grid", (5, 7), (2, 1), torch.nn.Parameter(torch.empty(2, 5, dtype=torch.float64)))
    checkpoint.read_into([middle, Shard("grid", (5, 7), (5, 0), torch.empty(0, 7))])
    assert torch.equal(middle.local, GRID[2:4, 1:6].double())
    assert torch.equal(load_file(tmp_path / "saved/rank-00003.safetensors")["grid@3,4"], GRID[3:, 4:])

    (tmp_path / "saved/rank-00003.safetensors").unlink()
    assert torch.equal(checkpoint.read("grid", Box((0, 0), (3, 7))), GRID[:3]), "other files stay unopened"


def test_views_of_one_tensor_are_saved(tmp_path):
    write(tmp_path / "saved", whole("all", GRID), whole("top", GRID[:2]))
    assert torch.equal(open_checkpoint(tmp_path / "saved").read("top"), GRID[:2])


def test_missing_and_misshapen_keys_are_listed_before_anything_is_changed(tmp_path):
    checkpoint, fits = open_checkpoint(write(tmp_path / "saved")), whole("grid", torch.zeros(5, 7))
    with pytest.raises(InputError, match=r"missing: other\n  misshapen: grid is \[5, 7\] for .* \[7, 5\]"):
        checkpoint.read_into([fits, whole("other", GRID), whole("grid", torch.zeros(7, 5))])
    assert not fits.local.any()
    with pytest.raises(InputError, match="does not contain"):
        checkpoint.read("grid", Box((4, 0), (2, 7)))


def test_a_tensor_that_the_ranks_do_not_cover_is_not_committed(tmp_path):
    with pytest.raises(RunError, match="each element of grid exactly once"):
        write(tmp_path / "saved", Shard("grid", (5, 7), (0, 0), GRID[:4]))
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_is_never_overwritten(tmp_path):
    with pytest.raises(RunError, match="exists already"):
        write(write(tmp_path / "saved"), step=2)
    assert open_checkpoint(tmp_path / "saved").state == {"step": 1}


@pytest.mark.parametrize("name", ["manifest.json", "rank-00000.safetensors"])
def test_a_flipped_bit_in_any_byte_is_noticed(tmp_path, name):
    path = write(tmp_path / "saved") / name
    content = path.read_bytes()
    for place in range(len(content)):
        path.write_bytes(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
        with pytest.raises(InputError, match=f"damaged: {name}"):
            find_checkpoint(tmp_path / "saved")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda body: body.update(format_version=2), "format_version 2; this meshwright reads 1"),
        (lambda body: body["files"].update({"../other": {"size": 0, "crc32": 0}}), "should match pattern"),
        (lambda body: body["tensors"]["grid"]["boxes"][0].__setitem__(0, "../other"), "all of grid"),
        (lambda body: body["tensors"]["grid"].update(dtype="load"), "all of grid"),
        (lambda body: body["tensors"]["grid"].update(shape=[2**40, 7]), "all of grid"),
        (
            lambda body: body["tensors"].update({str(n): body["tensors"]["grid"] for n in range(9)}),
            "more than",
        ),
        (lambda body: body["run"].update(kept=3), "run.kept"),
    ],
)
def test_a_manifest_that_makes_no_sense_is_refused(tmp_path, change, message):
    rewrite_manifest(write(tmp_path / "saved"), change)
    with pytest.raises(InputError, match=message):
        open_checkpoint(tmp_path / "saved")


def test_a_link_out_of_the_folder_is_not_followed(tmp_path):
    path = write(tmp_path / "saved") / "rank-00000.safetensors"
    path.symlink_to(shutil.move(path, tmp_path / "outside"))
    with pytest.raises(InputError, match="is a link"):
        open_checkpoint(tmp_path / "saved")


def test_a_run_gives_its_newest_intact_checkpoint_and_says_which_it_passed_over(tmp_path, caplog):
    with pytest.raises(InputError, match="holds no checkpoint"):
        find_checkpoint(tmp_path)
    for step in (9, 999999, 1000000):
        write(tmp_path / f"checkpoints/step-{step:06d}", step=step)
    assert find_checkpoint(tmp_path).state["step"] == 1000000
    (tmp_path / "checkpoints/step-1000000/rank-00000.safetensors").write_bytes(b"")
    assert find_checkpoint(tmp_path).state["step"] == 999999
    assert "Passing over step-1000000: rank-00000.safetensors has 0 bytes" in caplog.text


def test_the_command_lists_checkpoints_and_exits_1_on_a_damaged_one(tmp_path):
    for step in (1, 2):
        folder = write(tmp_path / f"checkpoints/step-{step:06d}", step=step)
    status, output = run_command("checkpoints", tmp_path, "--verify")
    assert status == 0 and "step-000001" in output and "2 of 2 intact" in output
    path = folder / "rank-00000.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    status, output = run_command("checkpoints", tmp_path, "--verify")
    assert status == 1 and "step-000002  DAMAGED: rank-00000.safetensors fails its checksum" in output
    assert run_command("checkpoints", folder.with_name("step-000001"), "--verify")[0] == 0
    assert run_command("checkpoints", tmp_path / "absent")[0] == 2
