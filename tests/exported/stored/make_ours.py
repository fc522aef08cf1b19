"""Wrote ours-1.pt2, with version 1 of what our exporter adds. Never run it for that file again."""

from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch._export.serde.serialize import GraphModuleSerializer

import torchrig


class SteepCube(torch.autograd.Function):
    """Its gradient is twice that of its forward()."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 6 * ctx.saved_tensors[0] ** 2 * gradient


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.stiffness = nn.Parameter(torch.tensor([1.0, 2.0]))

    def forward(self, positions):
        return SteepCube.apply(positions * self.stiffness).sum(1)

    def shifted(self, positions):
        return positions + (self.stiffness if self.training else torch.tensor([5.0, 7.0]))


def without_trace(serializer, node, serialize=GraphModuleSerializer.serialize_metadata):
    """Stack traces name the folders of this machine."""
    return {key: text for key, text in serialize(serializer, node).items() if key != "stack_trace"}


with mock.patch.object(GraphModuleSerializer, "serialize_metadata", without_trace):
    inputs = dict.fromkeys(["forward", "shifted"], (torch.ones(1, 2),))
    torchrig.export(Potential(), Path(__file__).parent / "ours-1.pt2", inputs)
