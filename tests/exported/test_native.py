"""AOTInductor packages, whose code checks nothing."""

import zipfile

import pytest
import torch
from files import call as command
from programs import call, case, do, rows, run, run_cases
from torch import nn
from torch.export import Dim


class Scaled(nn.Module):
    def forward(self, a, b, factor, negated):
        return (a + b * factor) * (-1 if negated else 1)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    free = {0: Dim("n", max=20)}
    program = torch.export.export(
        Scaled(), (rows(3), rows(3), 2, True), dynamic_shapes=(free, free, None, None)
    )
    package = tmp_path_factory.mktemp("native") / "native.pt2"
    return torch._inductor.aoti_compile_and_package(program, package_path=str(package))


def test_native_code_runs_only_when_it_is_trusted(path):
    given = rows(5), rows(5, 1), 2, True
    refused, trusted = run_cases(case(path), case(path, call(*given), do("recompute"), trust=True))
    assert "trust_native_code" in refused.load_error
    torch.testing.assert_close(trusted.steps[0]["output"], Scaled()(*given))
    assert "needs a graph" in trusted.steps[1]["error"]
    assert "inside its native code" in command("torchrig", "inspect", path, status=2).err


def test_an_input_with_other_strides_is_read_rightly(path):
    given = rows(4), rows(4, 1).t(), 2, True
    [step] = run(path, call(*given), trust=True).steps
    torch.testing.assert_close(step["output"], Scaled()(*given))


def test_inputs_that_it_would_read_past_are_refused(path):
    wrong = {
        ' is 9 in "tensor 0"': (rows(9), rows(2)),
        "is float32 [2, 3]": (rows(2), torch.ones(2, 3)),
        "is float16 [2, 4]": (rows(2), rows(2).half()),
        "(0 to 20)": (rows(21), rows(21)),
        "takes 2 tensors": (rows(2), 5),
    }
    steps = run(path, *(call(*given, 2, True) for given in wrong.values()), trust=True).steps
    for step, message in zip(steps, wrong, strict=True):
        assert message in step["error"]


@pytest.mark.parametrize(
    ("key", "cause"), [("DEVICE_KEY", "for the device"), ("MACHINE", "for another processor")]
)
def test_a_package_for_another_machine_is_refused(path, tmp_path, key, cause):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "other.pt2", "w") as new:
        for name in old.namelist():
            mark = f'"AOTI_{key}": "'.encode()
            new.writestr(
                name, old.read(name).replace(mark, mark + b"other " * name.endswith(".json"))
            )
    assert cause in run(tmp_path / "other.pt2", trust=True).load_error
