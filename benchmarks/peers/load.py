"""Python's side of bench_io.py: load.py tensors|module PATH MATRICES."""

import json
import sys
import time

import torch
from safetensors.torch import load_file


def main(mode: str, path: str, matrices: int) -> None:
    net = torch.nn.ModuleList()
    for _ in range(matrices if mode == "module" else 0):
        net.append(torch.nn.Linear(2048, 2048, bias=False, device="meta"))
    for parameter in net.to_empty(device="cpu").parameters():
        parameter.detach().zero_()
    torch.ones(1 << 20).sum()

    start = time.perf_counter()
    tensors = load_file(path) if path.endswith(".safetensors") else torch.load(path)
    if mode == "module":
        net.load_state_dict(tensors)
    loaded = time.perf_counter()
    total = sum(tensor.sum().item() for tensor in tensors.values())
    end = loaded if mode == "module" else time.perf_counter()
    print(json.dumps({"ms": 1000 * (end - start), "sum": total}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
