"""Exported programs on a GPU, against their models on the same one."""

import copy

import pytest
import torch
from architectures import IN_CI, export_architecture
from files import assert_same, convert
from files import call as command
from programs import assert_like_python, call, do, export, rows, run
from torch import nn
from torch.export import Dim

import torchrig


def tagger():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(50, 64), nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 5)
    ).eval()


TOKENS = torch.arange(15).view(3, 5)


@pytest.mark.parametrize("name", IN_CI)
def test_an_export_from_the_cpu_trains_and_infers_as_in_python(tmp_path, device, name):
    model, path = export_architecture(IN_CI[name], tmp_path / "model.pt2")
    inputs = IN_CI[name].inputs
    steps = [do("to", device), call(**inputs(1)), do("sgd"), call(**inputs(0))]
    steps += [do("eval"), call(infer=True, **inputs(1))]
    assert_like_python(model, path, *steps, tolerance=1e-3)


@pytest.mark.parametrize("name", ["ResNet", "BERT"])
def test_bf16_is_pythons(tmp_path, device, name):
    model, path = export_architecture(IN_CI[name], tmp_path / "model.pt2")
    step = call(precision="bf16", **IN_CI[name].inputs(1))
    assert_like_python(model, path, do("to", device), step, tolerance=0.03)


class MakesTensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.drop = nn.Dropout(0.5)

    def forward(self, x):
        return self.drop(self.fc(x)) + torch.arange(x.shape[0], device=x.device)[:, None]


@pytest.mark.parametrize("ours", [False, True])
def test_an_export_from_the_gpu_runs_there_and_on_the_cpu(tmp_path, device, ours):
    model, path = MakesTensors(), tmp_path / "model.pt2"
    there, sample, shapes = copy.deepcopy(model).to(device), (rows(3).to(device),), [{0: Dim("n")}]
    if ours:
        torchrig.export(there, path, sample, shapes)
    else:
        export(there, path, sample, shapes=shapes)
    steps = [do("to", "cpu"), call(rows(5)), do("to", device), call(rows(6))]
    assert_like_python(model, path, *steps, do("eval"), call(rows(2), infer=True), tolerance=1e-5)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_a_quantized_program_gives_what_it_does_on_the_cpu(tmp_path, device, dtype):
    path, small = export(tagger(), tmp_path / "model.pt2", (TOKENS,)), tmp_path / "small.pt2"
    command("torchrig", "quantize", path, small, "--dtype", dtype)
    step = call(TOKENS, infer=True)
    on_cpu, _, _, on_gpu = run(small, step, do("to", device), do("freeze"), step).steps
    torch.testing.assert_close(on_gpu["output"], on_cpu["output"])


def test_a_file_of_the_gpus_tensors_loads(tmp_path, device):
    torch.save(tagger().to(device).state_dict(), tmp_path / "weights.pt")
    assert_same(convert(tmp_path / "weights.pt"), tagger().state_dict())
