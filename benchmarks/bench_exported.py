"""Inference with exported programs, on two threads: a short sentence, and the first output."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial

from harness import ROOT, Peer, Result, Rounds, Side, peer, print_processor, print_table, run


def first_output(command: Sequence[object], **variables: str) -> Result:
    """The time from the start of a process to its line of JSON."""
    words = list(map(str, command))
    start = time.perf_counter()
    with subprocess.Popen(
        words,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as process:
        for line in process.stdout or []:
            if line.startswith("{"):
                return {"ms": 1000 * (time.perf_counter() - start), **json.loads(line)}
    sys.exit(f"{' '.join(words)} failed.")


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
        sides["torchrig"] = partial(run, ["bench_exported", "latency", folder])
        compare("all-MiniLM-L6-v2, one sentence of 16 tokens", sides, args.rounds)
    with tempfile.TemporaryDirectory(dir=ROOT / ".dev") as folder:
        run([*python, "prepare", folder, "bert"])
        ways = {"eager Python": "eager", "torch.export.load": "exported"}
        sides = {
            name: Peer(partial(first_output, [*python, way, folder, 0]))
            for name, way in ways.items()
        }
        sides["torchrig"] = partial(first_output, ["bench_exported", "first", folder])
        compare("From the start of the process to BERT's first output", sides, args.rounds)


if __name__ == "__main__":
    main()
