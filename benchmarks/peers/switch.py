"""Python's side of bench_switch.py: switch.py prepare|measure MODEL FOLDER.

Its best way: a module built on the meta device beforehand, mapped safetensors, and assign=True.
"""

import json
import shutil
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from page_cache import set_cached
from published import download, import_without_torchvision
from safetensors.torch import load_file, save_file


class Encoder(torch.nn.Module):
    def __init__(self, bert: torch.nn.Module) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.bert(tokens, return_dict=False)[0]


def build(name: str) -> Any:
    if name == "resnet50":
        return import_without_torchvision("timm").create_model(name).eval()
    transformers = import_without_torchvision("transformers")
    if name == "bert":
        return Encoder(transformers.BertModel.from_pretrained(download(name))).eval()
    return transformers.GPT2LMHeadModel.from_pretrained(download(name), use_cache=False).eval()


def prepare(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    sample = torch.rand(1, 3, 224, 224) if name == "resnet50" else torch.randint(30_000, (1, 128))
    save_file({"input": sample}, folder / "input.safetensors")
    if name != "bert":
        shutil.copyfile(download(name) / "model.safetensors", folder / "model.safetensors")
        return
    # The published file has older names and two unused heads, so both sides read this one.
    traced = torch.jit.trace(build(name), sample, check_trace=False)
    traced.save(folder / "traced.pt")
    save_file(
        {k: v.contiguous() for k, v in traced.state_dict().items()}, folder / "model.safetensors"
    )


def measure(name: str, folder: Path) -> dict[str, float]:
    net = build(name)
    path = folder / "model.safetensors"
    sample = load_file(folder / "input.safetensors")["input"]
    empty = {key: value.to("meta") for key, value in net.state_dict().items()}
    result = {}

    def switch(warm: bool) -> float:
        net.load_state_dict(empty, assign=True)
        set_cached(path, warm)
        start = time.perf_counter()
        weights = load_file(path)
        if name == "distilgpt2":
            weights["lm_head.weight"] = weights["transformer.wte.weight"]
        net.load_state_dict(weights, strict=False, assign=True)
        with torch.inference_mode():
            output = net(sample)
        elapsed = time.perf_counter() - start
        result["mean"] = getattr(output, "logits", output).abs().mean().item()
        return 1000 * elapsed

    switch(True)
    for cache in ("cold", "warm"):
        result[f"Python {cache}"] = statistics.median(switch(cache == "warm") for _ in range(3))
    return result


if __name__ == "__main__":
    step = prepare if sys.argv[1] == "prepare" else measure
    print(json.dumps(step(sys.argv[2], Path(sys.argv[3]))))
