"""recompute() against Python's non-reentrant checkpoint."""

import pytest
import torch
from files import assert_same, load, scenario
from safetensors.torch import save_file
from torch import nn
from torch.utils.checkpoint import checkpoint


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_nested_recomputation_gives_pythons_gradients_and_draws(precision, tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 8))
    x = torch.randn(6, 8)
    files = {name: tmp_path / f"{name}.safetensors" for name in ("model", "data")}
    save_file(net.state_dict(), files["model"])
    save_file({"x": x}, files["data"])
    scenario("recomputed", precision=precision, out=tmp_path / "out.pt", **files)

    def outer(rows):
        hidden = torch.dropout(checkpoint(net, rows, use_reentrant=False), 0.25, True)
        return net(hidden), hidden.sin()

    torch.manual_seed(3)
    with torch.autocast("cpu", enabled=precision == "bf16", cache_enabled=False):
        first, second = checkpoint(outer, x, use_reentrant=False)
        loss = (first * second).float().sum()
    loss.backward()
    expected = {"next_draw": torch.rand(3)} | {name: p.grad for name, p in net.named_parameters()}
    assert_same(load(tmp_path / "out.pt"), expected)
