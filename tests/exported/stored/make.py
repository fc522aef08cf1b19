"""Writes net-VERSION.pt2 with the PyTorch that runs it. exported_test.cpp has the model's twin."""

from pathlib import Path

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)
        self.norm = nn.BatchNorm1d(8)
        self.drop = nn.Dropout(0.25)

    def forward(self, x):
        return x + self.drop(self.norm(self.fc(x)).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 8)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(8, 10)
        self.head.weight = self.embed.weight
        self.register_buffer("offsets", torch.arange(8.0), persistent=False)
        self.constant = torch.full((8,), 0.125)

    def forward(self, tokens):
        places = torch.arange(tokens.shape[0], device=tokens.device)[:, None] / tokens.shape[0]
        x = self.embed(tokens) + self.offsets * self.constant.cos() + places
        with torch.no_grad():
            scale = x.abs().mean()
        x = torch.cond(tokens.shape[0] > 4, lambda t: t.sin(), lambda t: t.cos(), (x / scale,))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


torch.manual_seed(0)
shapes = [{0: torch.export.Dim("rows", max=100_000)}]
program = torch.export.export(Net(), (torch.arange(6),), dynamic_shapes=shapes)
# Stack traces name the folders of this machine.
for module in program.graph_module.modules():
    for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
        node.meta.pop("stack_trace", None)
version = ".".join(torch.__version__.split(".")[:2])
torch.export.save(program, Path(__file__).parent / f"net-{version}.pt2")
