"""The published models that tests and benchmarks use, in Python."""

import sys
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

REPOSITORIES = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "bert": "google-bert/bert-base-uncased",
    "distilgpt2": "distilbert/distilgpt2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


@cache
def download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    files = ["model.safetensors", "config.json"] + ["tokenizer.json"] * (
        not name.startswith("resnet")
    )
    paths = [hf_hub_download(REPOSITORIES[name], file) for file in files]
    return Path(paths[0]).parent


def generate(name: str) -> Any:
    """A ResNet or distilgpt2 with random weights and no dropout. It needs no network."""
    if name.startswith("resnet"):
        return import_without_torchvision("timm").create_model(name, zero_init_last=False)
    transformers = import_without_torchvision("transformers")
    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    config = transformers.GPT2Config(n_layer=6, use_cache=False, **dropouts)
    return transformers.GPT2LMHeadModel(config)


def import_without_torchvision(package: str) -> Any:
    """Imports timm or transformers. PyPI's torchvision does not load on conda's torch, and these
    models use none of it."""
    for name in [name for name in sys.modules if name.startswith("torchvision")]:
        del sys.modules[name]
    if package == "transformers":
        sys.modules["torchvision"] = None  # type: ignore[assignment]
        return __import__(package)
    parts = ["", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"]
    parts += [".models", ".models.feature_extraction"]
    for part in parts:
        stand_in = MagicMock()
        for name in ("ToTensor", "FrozenBatchNorm2d"):
            setattr(stand_in, name, type(name, (), {}))
        sys.modules["torchvision" + part] = stand_in
    return __import__(package)
