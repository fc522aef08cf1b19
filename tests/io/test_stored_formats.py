"""Files in each version of our own formats keep opening. Add to stored/, and change nothing."""

import shutil
from pathlib import Path

import pytest
import torch
from files import call, scenario

V1 = Path(__file__).parent / "stored" / "v1"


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


def test_a_version_1_checkpoint_resumes(tmp_path):
    folder = shutil.copytree(V1 / "run", tmp_path / "run")
    job = scenario("job", dir=folder, width=4, precision="fp16", stop_after=4)
    assert "started step=3" in job.out
