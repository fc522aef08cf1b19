"""Inference with exported programs, on two threads: a short sentence, and the first output."""

import argparse
import os
import tempfile
from functools import partial

from harness import (
    ROOT,
    Peer,
    Rounds,
    Side,
    first_output,
    peer,
    print_processor,
    print_table,
    run,
)


def compare(title: str, sides: dict[str, Side], rounds: int) -> None:
    measured = Rounds(sides, rounds)
    rows = [["", "ms", "speed"]]
    for side in sides:
        measured.require_agreement(side, "eager Python", "mean", 1e-4)
        name = ", ".join(filter(None, (side, measured.allocator(side))))
        rows.append([name, measured.spread(side), f"{measured.speedup(side, 'eager Python'):.2f}x"])
    print_table(title, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "2"
    print_processor()
    python = peer("exported")
    with tempfile.TemporaryDirectory(dir=ROOT / ".dev") as folder:
        run([*python, "prepare", folder, "minilm"])
        ways = {"eager Python": "eager", "ONNX Runtime": "onnx", "AOTInductor": "native"}
        sides: dict[str, Side] = {
            name: Peer(partial(run, [*python, way, folder, 500])) for name, way in ways.items()
        }
        sides["torchrig"] = partial(run, ["bench", "exported", "latency", folder])
        compare("all-MiniLM-L6-v2, one sentence of 16 tokens", sides, args.rounds)
    with tempfile.TemporaryDirectory(dir=ROOT / ".dev") as folder:
        run([*python, "prepare", folder, "bert"])
        ways = {"eager Python": "eager", "torch.export.load": "exported"}
        sides = {
            name: Peer(partial(first_output, [*python, way, folder, 0]))
            for name, way in ways.items()
        }
        sides["torchrig"] = partial(first_output, ["bench", "exported", "first", folder])
        compare("From the start of the process to BERT's first output", sides, args.rounds)


if __name__ == "__main__":
    main()
