"""forecast.py OUT.pt2: the network that heat.f90 trains."""

import sys

import torch
from torch import nn

import torchrig


class Forecast(nn.Module):
    """From a plate's temperatures, with a border of one cell, to their change in the interior."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(1, 8, 3), nn.Tanh(), nn.Conv2d(8, 1, 1))

    def forward(self, plate: torch.Tensor) -> torch.Tensor:
        return self.layers(plate[None, None])[0, 0]


torch.manual_seed(0)
model = Forecast().double()
torchrig.export(model, sys.argv[1], (torch.rand(26, 18).double(),), dynamic_shapes=False)
