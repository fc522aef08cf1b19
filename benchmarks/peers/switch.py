"""Python's side of bench_switch.py: switch.py prepare|generate|measure MODEL FOLDER.

Its best way: a module built on the meta device beforehand, mapped safetensors, and assign=True.
On a GPU it also copies them from pinned memory.
"""

import json
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from harness import DEVICE, PEER_DEVICE
from page_cache import set_cached
from published import download, generate, import_without_torchvision
from safetensors.torch import load_file, save_file


class Encoder(torch.nn.Module):
    def __init__(self, bert: torch.nn.Module) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.bert(tokens, return_dict=False)[0]


def build(name: str) -> Any:
    if name != "bert":
        return generate(name).eval()
    transformers = import_without_torchvision("transformers")
    return Encoder(transformers.BertModel.from_pretrained(download(name))).eval()


def write_input(name: str, folder: Path) -> torch.Tensor:
    torch.manual_seed(0)
    sample = torch.rand(1, 3, 224, 224) if name == "resnet50" else torch.randint(30_000, (1, 128))
    save_file({"input": sample}, folder / "input.safetensors")
    return sample


def write_generated(name: str, folder: Path) -> None:
    write_input(name, folder)
    weights = build(name).state_dict()
    weights.pop("lm_head.weight", None)
    save_file(weights, folder / "model.safetensors")


def prepare(name: str, folder: Path) -> None:
    sample = write_input(name, folder)
    if name != "bert":
        shutil.copyfile(download(name) / "model.safetensors", folder / "model.safetensors")
        return
    # The published file has older names and two unused heads, so both sides read this one.
    net = build(name)
    torch.export.save(torch.export.export(net, (sample,)), folder / "model.pt2")
    save_file(net.state_dict(), folder / "model.safetensors")


def measure(name: str, folder: Path) -> dict[str, float]:
    net = build(name).to(PEER_DEVICE)
    path = folder / "model.safetensors"
    sample = load_file(folder / "input.safetensors", PEER_DEVICE)["input"]
    empty = {key: value.to("meta") for key, value in net.state_dict().items()}
    result = {}

    def switch(warm: bool, read: Callable[[], dict[str, torch.Tensor]]) -> float:
        net.load_state_dict(empty, assign=True)
        set_cached(path, warm)
        start = time.perf_counter()
        weights = read()
        if name == "distilgpt2":
            weights["lm_head.weight"] = weights["transformer.wte.weight"]
        net.load_state_dict(weights, strict=False, assign=True)
        with torch.inference_mode():
            output = net(sample)
        if PEER_DEVICE == "cuda":
            torch.cuda.synchronize()
        elapsed = time.perf_counter() - start
        result["mean"] = getattr(output, "logits", output).abs().mean().item()
        return 1000 * elapsed

    def time_both(way: str, read: Callable[[], dict[str, torch.Tensor]]) -> None:
        switch(True, read)
        for cache in ("cold", "warm"):
            times = (switch(cache == "warm", read) for _ in range(3))
            result[f"{way} {cache}"] = statistics.median(times)

    time_both("Python", lambda: load_file(path, PEER_DEVICE))
    if DEVICE != "cpu":
        keep = torch.Tensor.pin_memory if PEER_DEVICE == "cuda" else torch.clone
        host = {key: keep(value) for key, value in load_file(path).items()}
        time_both(
            "Python, host memory",
            lambda: {key: value.to(PEER_DEVICE, non_blocking=True) for key, value in host.items()},
        )
    return result


if __name__ == "__main__":
    steps: dict[str, Callable[[str, Path], object]] = {
        "prepare": prepare,
        "generate": write_generated,
        "measure": measure,
    }
    print(json.dumps(steps[sys.argv[1]](sys.argv[2], Path(sys.argv[3]))))
