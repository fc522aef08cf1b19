"""The inputs of an exported program: their forms, and the errors for wrong ones."""

import pytest
import torch
from programs import assert_like_python, call, do, export, run
from torch import nn
from torch.export import Dim


class Net(nn.Module):
    def forward(self, x, batch, count, scale=2.0, *, flag=True, extra=None):
        a, b = batch["pair"]
        return (
            x.repeat(2, 1) * scale + batch["twice"] + a.sum() + b * count + (extra if flag else 0)
        )


def inputs(n=4, **changes):
    batch = {"twice": torch.ones(2 * n, 3), "pair": (torch.ones(n + 1), torch.tensor(2))}
    return {"x": torch.rand(n, 3), "batch": batch, "count": 5, "extra": torch.rand(3)} | changes


def nested(**changes):
    return inputs(batch=inputs()["batch"] | changes)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    n = Dim("n", min=3, max=20)
    given = inputs()
    shapes = {
        "x": {0: n},
        "batch": {"twice": {0: 2 * n}, "pair": ({0: n + 1}, None)},
        "count": Dim.DYNAMIC,
        "scale": None,
        "flag": None,
        "extra": None,
    }
    args = given["x"], given["batch"], 5, 2.0
    return export(
        Net(),
        tmp_path_factory.mktemp("inputs") / "net.pt2",
        args,
        {"flag": True, "extra": given["extra"]},
        shapes,
    )


def test_inputs_go_by_position_or_by_name_and_constants_may_be_left_out(path):
    x, batch, _, extra = inputs(7).values()
    reordered = {"pair": list(batch["pair"]), "twice": batch["twice"]}
    assert_like_python(
        Net(),
        path,
        call(x, batch, 9, 2, extra=extra, flag=True),
        call(x, extra=extra, count=3, batch=reordered),
    )
    by_position, by_name = run(
        path, call(x, batch, 9, 2.0, True, extra), call(x, batch, 9, extra=extra)
    ).steps
    assert torch.equal(by_position["output"], by_name["output"])


def test_the_signature_has_names_dtypes_shapes_and_ranges(path):
    lines = run(path, do("describe")).steps[0]["signature"].splitlines()
    n = lines[0].split("[")[1].split()[0]
    assert lines[:4] == [
        f"input  x: float32 [{n} (3 to 20), 3]",
        f"input  batch.twice: float32 [2 * {n} (6 to 40), 3]",
        f"input  batch.pair.0: float32 [{n} + 1 (4 to 21)]",
        "input  batch.pair.1: int64 []",
    ]
    assert lines[4].startswith("input  count: an int")
    assert lines[5:] == [
        "input  scale: the constant 2.",
        "input  flag: the constant True",
        "input  extra: float32 [3]",
        f"output output: float32 [2 * {n} (6 to 40), 3]",
    ]


def test_a_wrong_input_is_named_with_what_was_exported(path):
    wrong = [
        (
            inputs(x=torch.ones(4, 3).double()),
            '"x" is float64 [4, 3], but was exported as float32 [s',
        ),
        (inputs(x=torch.ones(4, 2)), '"x" is float32 [4, 2], but'),
        (inputs(x=torch.ones(12)), '"x" is float32 [12], but'),
        (inputs(x=3), '"x" is 3, but'),
        (inputs(2), "(3 to 20), 3]"),
        (inputs(21), "(3 to 20), 3]"),
        (nested(twice=torch.ones(10, 3)), ' is 4 in "x"'),
        (nested(pair=(torch.ones(5),)), '"batch.pair" was exported as a tuple or list of 2'),
        (nested(more=1), '"batch" was exported as a dict with the keys "twice", "pair"'),
        (inputs(count=0.5), '"count" is 0.5, but was exported as an int'),
        (inputs(scale=3), '"scale" is 3, but was exported as the constant 2'),
        (inputs(flag=False), '"flag" is False, but'),
        (
            inputs(other=1),
            'no input "other". It was exported as forward(x, batch, count, scale, flag, extra)',
        ),
        ({"x": torch.ones(4, 3)}, 'not given its input "batch"'),
    ]
    steps = [call(**given) for given, _ in wrong] + [call(*range(7)), call(1, x=1)]
    messages = [message for _, message in wrong] + ["takes 6 inputs, but was given 7", '"x" twice']
    for result, message in zip(run(path, *steps).steps, messages, strict=True):
        assert message in result["error"]


class Branching(nn.Module):
    def forward(self, *xs, **more):
        a, b = xs[0].shape[0], more["y"].shape[0]
        return xs[0] + 1 if a % 4 == 0 and a // 2 < b else xs[0] - 1


@pytest.mark.parametrize("strict", [False, True])
def test_a_branch_that_the_export_took_is_not_taken_for_other_sizes(tmp_path, strict):
    shapes = {"xs": ({0: Dim.AUTO},), "y": {0: Dim.AUTO}}
    path = export(
        Branching(),
        tmp_path / "net.pt2",
        (torch.ones(8),),
        {"y": torch.ones(5)},
        shapes,
        strict=strict,
    )
    assert_like_python(Branching(), path, call(torch.ones(12), y=torch.ones(7)))
    outcome = run(path, call(torch.ones(6), y=torch.ones(7)), call(torch.ones(12), y=torch.ones(6)))
    assert all("holds only if" in step["error"] for step in outcome.steps)
    assert "y.size(0) is 6" in outcome.steps[1]["error"]


def test_a_batch_of_one_passes_as_in_python(tmp_path):
    net = nn.Linear(3, 2)
    path = export(net, tmp_path / "net.pt2", (torch.ones(4, 3),), shapes=({0: Dim.AUTO},))
    assert_like_python(net, path, call(torch.rand(1, 3)))
