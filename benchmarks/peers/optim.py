"""Python's fused AdamW, on the tensors of bench_optim.cpp."""

import json
import statistics
import timeit

import torch


def step_milliseconds(count: int, size: int, runs: int) -> float:
    parameters = [torch.randn(size, requires_grad=True) for _ in range(count)]
    for parameter in parameters:
        parameter.grad = torch.randn(size)
    optimizer = torch.optim.AdamW(parameters, fused=True)
    times = timeit.repeat(optimizer.step, number=1, repeat=runs + runs // 5)
    return 1000 * statistics.median(times[-runs:])


if __name__ == "__main__":
    large, small = step_milliseconds(8, 1_000_000, 40), step_milliseconds(300, 256, 500)
    print(json.dumps({"large": large, "small": small}))
