"""Optimizer state as real checkpoints hold it goes into C++, takes a step, and comes back."""

import copy
from pathlib import Path
from typing import Any

import numpy
import pytest
import torch
from files import load, save, scenario
from torch.nn import functional


class Run:
    """The network of `scenario optimize`, after one step in Python."""

    def __init__(self, name: str, **options: Any) -> None:
        generator = torch.Generator().manual_seed(0)
        shapes = [(8, 4), (8, 2), (5, 4), (5,), (2, 5), (2,)]
        self.x, self.y, *params = (torch.randn(shape, generator=generator) for shape in shapes)
        self.name = name
        self.params = [tensor.requires_grad_() for tensor in params]
        self.optimizer = getattr(torch.optim, name)(self.params, **options)
        self.step()

    def step(self) -> None:
        self.optimizer.zero_grad()
        hidden = functional.linear(self.x, *self.params[:2]).tanh()
        functional.mse_loss(functional.linear(hidden, *self.params[2:]), self.y).backward()
        self.optimizer.step()

    def state(self) -> Any:
        return copy.deepcopy(self.optimizer.state_dict())

    def assert_cpp_steps_alike(self, state: Any, folder: Path) -> Any:
        """Both go on from `state` for a step. Returns the state that C++ sends back."""
        test = {
            "optimizer": self.name,
            "fused": int(bool(self.optimizer.defaults["fused"])),
            "params": [tensor.detach() for tensor in self.params],
            "x": self.x[None, None],
            "y": self.y[None, None],
            "state": state,
        }
        path = save([test], folder / "in.pt")
        self.optimizer.load_state_dict(state)
        self.step()
        scenario("optimize", in_=path, out=folder / "out.pt")
        (result,) = load(folder / "out.pt")
        torch.testing.assert_close(result["params"], self.params)
        return result["state"]


def test_options_may_be_numpy_numbers(tmp_path: Path) -> None:
    run = Run("SGD", lr=0.1 * numpy.cos(0.3), momentum=numpy.float32(0.5))
    (group,) = run.assert_cpp_steps_alike(run.state(), tmp_path)["param_groups"]
    assert (group["lr"], group["momentum"]) == (0.1 * numpy.cos(0.3), 0.5)


def test_state_from_before_amsgrad_is_loaded(tmp_path: Path) -> None:
    run = Run("Adam", lr=0.05)
    new = run.state()
    # Those versions knew a parameter by its id(), and counted steps in an int.
    ids = [140037660819040 - 80 * i for i in new["state"]]
    options = {key: new["param_groups"][0][key] for key in ["lr", "betas", "eps", "weight_decay"]}
    old = {
        "state": {ids[i]: entry | {"step": 1} for i, entry in new["state"].items()},
        "param_groups": [options | {"params": ids}],
    }
    assert run.assert_cpp_steps_alike(old, tmp_path)["param_groups"][0]["amsgrad"] is False


@pytest.mark.parametrize(("name", "fused"), [("AdamW", True), ("SGD", True), ("AdamW", None)])
def test_state_sent_back_keeps_fused_and_initial_lr(
    tmp_path: Path, name: str, fused: bool | None
) -> None:
    run = Run(name, lr=0.25, fused=fused)
    torch.optim.lr_scheduler.ConstantLR(run.optimizer, factor=0.5)
    state = run.assert_cpp_steps_alike(run.state(), tmp_path)
    run.optimizer.load_state_dict(state)
    (group,) = run.optimizer.param_groups
    assert (bool(group["fused"]), group["initial_lr"], group["lr"]) == (bool(fused), 0.25, 0.125)
    run.step()
