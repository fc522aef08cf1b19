"""Exports the base for train_and_serve: train_and_serve.py OUT.pt2.

It has learnt to tell which of eight numbers is the largest.
"""

import sys
from collections import OrderedDict

import torch
from torch import nn

import torchrig

torch.manual_seed(0)
model = nn.Sequential(OrderedDict(hidden=nn.Linear(8, 256), relu=nn.ReLU(), head=nn.Linear(256, 8)))
adamw = torch.optim.AdamW(model.parameters(), 0.01)
for _ in range(200):
    x = torch.randn(256, 8)
    adamw.zero_grad()
    nn.functional.cross_entropy(model(x), x.argmax(1)).backward()
    adamw.step()
torchrig.export(model, sys.argv[1], (torch.randn(2, 8),), [{0: torch.export.Dim.AUTO}])
