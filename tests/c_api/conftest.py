import pytest
import torch
from torch import nn

import torchrig


def make_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


@pytest.fixture
def net():
    return make_net()


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    """The file of `net`."""
    path = tmp_path_factory.mktemp("c_api") / "net.pt2"
    torchrig.export(make_net(), path, (torch.randn(5, 4),))
    return path


@pytest.fixture
def export(tmp_path):
    def export(model, inputs, **options):
        torchrig.export(model, tmp_path / "model.pt2", inputs, **options)
        return tmp_path / "model.pt2"

    return export
