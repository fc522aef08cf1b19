"""Files in each version of our own formats keep opening. Add to stored/, and change nothing."""

import shutil
from pathlib import Path

import pytest
import torch
from checkpoint.saved import read_checkpoint, read_json
from files import call, scenario
from processes import run, torchrig_run
from processes import scenario as command_of

V1 = Path(__file__).parent / "stored" / "v1"
V2 = V1.with_name("v2")
V3 = V1.with_name("v3")


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pack"])
def test_version_1_weights_open_with_their_tie(tmp_path, name):
    call("torchrig", "convert", V1 / name, tmp_path / "out.pt")
    tensors = torch.load(tmp_path / "out.pt", weights_only=True)
    assert tensors["embed.weight"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert tensors["head.weight"].data_ptr() == tensors["embed.weight"].data_ptr()
    assert tensors["wave"].tolist() == [1 + 2j]


def test_a_version_1_plan_orders_a_pack(tmp_path):
    pack = tmp_path / "out.pack"
    call("torchrig", "pack", V1 / "weights.safetensors", pack, "--plan", V1 / "plan.json")
    assert pack.read_bytes() == (V1 / "weights.pack").read_bytes()


def run_version_1_job(folder, **options):
    return scenario("job", dir=folder, width=4, precision="fp16", keep=0, **options)


def newest(folder):
    return max(folder.glob("checkpoint-*"))


def test_a_version_1_checkpoint_restores_every_bit(tmp_path):
    folder = shutil.copytree(V1 / "run", tmp_path / "run")
    assert "started step=3" in run_version_1_job(folder, resave=1).out
    assert read_json(newest(folder), "manifest")["version"] == 2
    assert read_checkpoint(newest(folder)) == read_checkpoint(newest(V1 / "run"))


def test_version_1_restores_every_bit_beside_version_2(tmp_path):
    folder = shutil.copytree(V1 / "run", tmp_path / "run")
    old = newest(folder)
    run_version_1_job(folder, stop_after=5)
    assert "started step=5" in run_version_1_job(folder, resave=1).out

    assert "started step=3" in run_version_1_job(folder, resave=1, from_=old).out
    assert read_checkpoint(newest(folder)) == read_checkpoint(old)

    for checkpoint in set(folder.glob("checkpoint-*")) - {old}:
        (checkpoint / "rank-0.json").unlink()
    assert run_version_1_job(folder, resave=1).err.count("Passing over a damaged") == 4
    assert newest(folder).name == "checkpoint-000008"
    assert read_checkpoint(newest(folder)) == read_checkpoint(old)


@pytest.mark.parametrize(
    ("stored", "options", "left"),
    [
        (V1, {"precision": "fp16"}, [1, 4]),
        # These two have a metric, so they may have been kept as the best.
        (V2, {"master": 1, "ema": 1}, [1, 3, 4]),
        (V3, {"ema": 1}, [1, 3, 4]),
    ],
)
def test_a_run_from_before_lines_keeps_all_that_may_be_needed(tmp_path, stored, options, left):
    folder = shutil.copytree(stored / "run", tmp_path / "run")
    shutil.copytree(newest(folder), folder / "checkpoint-000001")
    assert "started step=3" in scenario("job", dir=folder, width=4, keep=1, resave=1, **options).out
    assert sorted(int(path.name[-6:]) for path in folder.glob("checkpoint-*")) == left


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_version_2_checkpoint_of_two_ranks_restores_every_bit(size, tmp_path):
    folder = shutil.copytree(V2 / "run", tmp_path / "run")
    job = command_of("job", dir=folder, width=4, sharded=1, master=1, ema=1, resave=1)
    assert "started step=3" in run(torchrig_run(size, job)).out
    assert newest(folder).name == "checkpoint-000004"
    parts, ranks = read_checkpoint(newest(folder))
    stored_parts, stored_ranks = read_checkpoint(newest(V2 / "run"))
    assert parts == stored_parts
    assert ranks[:2] == stored_ranks[:size]


@pytest.mark.parametrize(("size", "fully"), [(1, 0), (2, 1), (3, 1)])
def test_a_version_3_checkpoint_of_two_teams_restores_every_bit(size, fully, tmp_path):
    folder = shutil.copytree(V3 / "run", tmp_path / "run")
    job = command_of("job", dir=folder, width=4, fully=fully, ema=1, resave=1)
    assert "started step=3" in run(torchrig_run(size, job)).out
    assert newest(folder).name == "checkpoint-000004"
    assert read_json(newest(folder), "manifest")["version"] == (3 if fully else 2)
    parts, ranks = read_checkpoint(newest(folder))
    stored_parts, stored_ranks = read_checkpoint(newest(V3 / "run"))
    assert parts == stored_parts
    assert ranks == stored_ranks[:size]
