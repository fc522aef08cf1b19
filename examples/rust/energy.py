"""energy.py OUT.pt2: the energy model of src/main.rs."""

import sys

import torch
from torch import nn

import torchrig


class PairEnergy(nn.Module):
    """A learned function of each pair's squared distance, summed over the pairs of atoms."""

    def __init__(self) -> None:
        super().__init__()
        self.pair = nn.Sequential(nn.Linear(1, 32), nn.SiLU(), nn.Linear(32, 1))

    def forward(self, positions: torch.Tensor) -> torch.Tensor:
        squares = (positions[:, None] - positions[None]).square().sum(-1, keepdim=True)
        return self.pair(torch.exp(-squares))[..., 0].triu(1).sum()


torch.manual_seed(0)
model = PairEnergy().double()
torchrig.export(model, sys.argv[1], (torch.randn(6, 3).double(),))
