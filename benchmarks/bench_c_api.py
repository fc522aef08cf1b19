"""What the C interface adds to the same call in C++, on frozen models of one row and one thread."""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from harness import Rounds, print_processor, print_table, run
from torch import nn

import torchrig

WIDTH = 48
MODELS = {
    "One linear layer, 48-12": nn.Linear(WIDTH, 12),
    "MLP 48-256-128-12": nn.Sequential(
        nn.Linear(WIDTH, 256), nn.ELU(), nn.Linear(256, 128), nn.ELU(), nn.Linear(128, 12)
    ),
}
INPUTS = {"kept": "wrapped once", "new": "wrapped for each call"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print_processor()
    rows = [["", "Input", "C++", "C", "added"]]
    for name, model in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.pt2"
            torchrig.export(model, path, (torch.zeros(2, WIDTH),))
            side = partial(run, ["bench", "c_api", path, WIDTH], OMP_NUM_THREADS="1")
            measured = Rounds({name: side}, rounds)
        for way, title in INPUTS.items():
            figures = [f"C++ {way}", f"C {way}"]
            if (
                len(
                    {
                        result[f"{f} output"]
                        for f in figures
                        for result in measured.results[name][""]
                    }
                )
                > 1
            ):
                sys.exit(f"C and C++ give other outputs for {name}.")
            pairs = zip(*(measured.values(name, figure) for figure in figures), strict=True)
            added = statistics.median(c - cpp for cpp, c in pairs)
            rows.append(
                [name, title, *(measured.spread(name, f) for f in figures), f"{added:+.2f}"]
            )
    print_table("A call, microseconds", rows)


if __name__ == "__main__":
    main()
