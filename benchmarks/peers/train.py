"""Tuned Python, on the work of bench_train.cpp: train.py WORK ddp|compiled|zero|fsdp2 STEPS."""

import json
import os
import resource
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import PEER_DEVICE
from published import generate
from torch import nn
from torch.distributed.fsdp import fully_shard


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(256)
        self.qkv = nn.Linear(256, 768)
        self.proj = nn.Linear(256, 256)
        self.norm2 = nn.LayerNorm(256)
        self.up = nn.Linear(256, 1024)
        self.down = nn.Linear(1024, 256)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.norm1(x)).unflatten(2, (3, 4, 64)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.proj(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens).logits.flatten(0, 1)


def mlp(inputs: int, hidden: int, outputs: int) -> list[nn.Module]:
    first, second = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden)
    return [first, nn.ReLU(), second, nn.ReLU(), nn.Linear(hidden, outputs)]


def cnn(side: int) -> list[nn.Module]:
    layers = []
    for inputs, outputs in ((1, 16), (16, 32)):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
    hidden = nn.Linear(32 * (side // 4) ** 2, 128)
    return [*layers, nn.Flatten(), hidden, nn.ReLU(), nn.Linear(128, 10)]


def make_work(name: str) -> tuple[list[nn.Module], tuple[int, ...], int]:
    if name == "mlp":
        return mlp(784, 256, 10), (64, 784), 10
    if name == "wide":
        return mlp(1024, 2048, 1024), (32, 1024), 1024
    if name == "blocks":
        sizes = 1024, 4096
        blocks = ([nn.Linear(*sizes), nn.ReLU(), nn.Linear(*sizes[::-1])] for _ in range(8))
        return [nn.Sequential(*block) for block in blocks], (64, 1024), 1024
    if name == "resnet18":
        return [generate(name)], (8, 3, 224, 224), 1000
    if name == "gpt2":
        return [Logits(generate("distilgpt2"))], (2, 256), 50257
    if name.startswith("cnn"):
        side = 28 if name == "cnn28" else 8
        return cnn(side), (32, 1, side, side), 10
    return [*(Block() for _ in range(4)), nn.Flatten(), nn.Linear(32 * 256, 10)], (4, 32, 256), 10


def main(work: str, mode: str, steps: int) -> None:
    on_gpu = PEER_DEVICE == "cuda"
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    if work == "idle":
        time.sleep(1)
        dist.barrier()
        print("{}")
        return
    layers, shape, classes = make_work(work)
    net = nn.Sequential(*layers)
    torch.manual_seed(0)
    for parameter in net.parameters():
        parameter.detach().normal_(0, 0.02)
    torch.manual_seed(1 + dist.get_rank())
    inputs = torch.randint(classes, shape) if work == "gpt2" else torch.randn(shape)
    rows = inputs.numel() if work == "gpt2" else len(inputs)
    labels = torch.randint(classes, (1009, rows)).to(PEER_DEVICE).unbind()
    inputs = inputs.to(PEER_DEVICE)
    net.to(PEER_DEVICE)
    if work == "resnet18":
        net.to(memory_format=torch.channels_last)
        inputs = inputs.contiguous(memory_format=torch.channels_last)

    if mode == "fsdp2":
        mesh = dist.init_device_mesh(PEER_DEVICE, (dist.get_world_size(),))
        for layer in layers:
            fully_shard(layer, mesh=mesh)
        model = fully_shard(net, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(
            net, gradient_as_bucket_view=True, static_graph=True, broadcast_buffers=False
        )
    if mode == "compiled":
        model = torch.compile(model)
    if mode == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(
            net.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, lr=1e-4, fused=True
        )
    else:
        optimizer = torch.optim.AdamW(net.parameters(), 1e-4, fused=True)

    def step(index: int) -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels[index % len(labels)])
        loss.backward()
        optimizer.step()
        return loss.detach()

    losses = [step(index) for index in range(max(3, steps // 5))]
    dist.barrier()
    if on_gpu:
        torch.cuda.synchronize()
    start = time.perf_counter()
    for index in range(steps):
        step(len(losses) + index)
    if on_gpu:
        torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    states = getattr(optimizer, "optim", optimizer).state.values()
    result = {
        "ms": 1000 * elapsed / steps,
        "loss": losses[min(10, len(losses)) - 1].item(),
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "state_mib": sum(2 * state["exp_avg"].nbytes for state in states) / 2**20,
    }
    if dist.get_rank() == 0:
        print(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
