"""LambdaLR against Python's, on a state that Python saved."""

import pytest
import torch
from files import load, scenario
from torch.optim.lr_scheduler import LambdaLR, StepLR


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("done", [0, 4])
def test_rates_start_from_the_saved_initial_lr(done, tmp_path):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.3)
    earlier = StepLR(optimizer, 1, 0.5)
    for _ in range(4):
        earlier.step()
    torch.save(optimizer.state_dict(), tmp_path / "in.pt")
    scenario("scheduled", in_=tmp_path / "in.pt", done=done, out=tmp_path / "out.pt")

    schedule = LambdaLR(optimizer, lambda step: 1 / (step + 1), last_epoch=done - 1)
    expected = []
    for _ in range(3):
        expected += schedule.get_last_lr()
        schedule.step()
    rates, state = load(tmp_path / "out.pt")
    assert rates == expected
    assert state["param_groups"][0]["initial_lr"] == 0.3
