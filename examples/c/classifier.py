"""classifier.py OUT.pt2: a small classifier for infer.c."""

import sys

import torch
from torch import nn

import torchrig

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3))
torchrig.export(model, sys.argv[1], (torch.randn(2, 4),))
