"""Exports a causal language model for finetune_exported: export_model.py NAME_OR_FOLDER OUT."""

import sys

import torch
from transformers import AutoModelForCausalLM

import torchrig

name, out = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
model.config.save_pretrained(out)
model.config.use_cache = False
tokens = torch.zeros(2, 8, dtype=torch.long)
shapes = [{0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}]
torchrig.export(model, f"{out}/model.pt2", (tokens,), shapes)
