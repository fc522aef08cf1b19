"""Training steps on two ranks of one thread, against tuned Python DDP."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from finetuning import finetune, make_tokens
from harness import ROOT, Result, Rounds, peer, print_table, run

WORKS = {
    "mlp": ("MLP 784-256-256-10, batch 64", 600),
    "wide": ("MLP 1024-2048-2048-1024, batch 32", 30),
    "cnn": ("The demo's CNN, 8x8 pixels, batch 32", 500),
    "cnn28": ("The demo's CNN, 28x28 pixels, batch 32", 100),
    "transformer": ("Transformer, 4 layers of width 256, 4 sequences of 32", 30),
}
PYTHON = "Python DDP"
on_two_ranks = partial(run, ranks=2, OMP_NUM_THREADS="1")


def compare(work: str, rounds: int) -> None:
    title, steps = WORKS[work]

    def ours(mode: str, transport: str = "auto") -> Callable[[], Result]:
        return partial(
            on_two_ranks, ["bench_train", work, mode, steps], TORCHRIG_TRANSPORT=transport
        )

    # Python cannot synchronise BatchNorm on the CPU, so its equal is our run without that.
    has_batch_norm = work.startswith("cnn")
    sides: dict[str, Callable[[], Result]] = {
        PYTHON: partial(on_two_ranks, [*peer("train"), work, "ddp", steps]),
        "torchrig": ours("ddp"),
        "torchrig, local BatchNorm": ours("local-bn"),
        "torchrig on Gloo": ours("local-bn", "gloo"),
        "torchrig, sharded": ours("sharded"),
        "Python ZeroRedundancyOptimizer": partial(
            on_two_ranks, [*peer("train"), work, "zero", steps]
        ),
        "no communication": ours("alone"),
    }
    del sides["torchrig, sharded" if has_batch_norm else "torchrig, local BatchNorm"]
    if work != "wide":
        del sides["Python ZeroRedundancyOptimizer"]
    measured = Rounds(sides, rounds)
    rows = [["", "ms a step", "speed", "peak MiB", "optimizer MiB"]]
    for side in sides:
        if side != "no communication" and not (has_batch_norm and side == "torchrig"):
            measured.require_agreement(side, PYTHON, "loss", 1e-4)
        memory = (
            f"{measured.median(side, key):.{d}f}" for key, d in (("peak_mib", 0), ("state_mib", 1))
        )
        rows.append(
            [side, measured.spread(side), f"{measured.speedup(side, PYTHON):.2f}x", *memory]
        )
    print_table(title, rows)
    if has_batch_norm:
        cost = measured.speedup("torchrig, local BatchNorm", "torchrig") - 1
        print(f"\nSynchronising BatchNorm changes the step by {cost:+.0%}.")


def memory() -> None:
    growth = on_two_ranks(["bench_train", "cnn", "ddp", 10_000])["growth_mib"]
    print(f"\nOver 10,000 steps of the CNN, rank 0's memory changes by {growth:+.1f} MiB.")


def finetuning(rounds: int) -> None:
    with tempfile.TemporaryDirectory(dir=ROOT / ".dev") as folder:
        tokens = make_tokens(Path(folder))
        names = {"Accelerate": "python", "torchrig": "ours", "torchrig, sharded": "sharded"}
        sides = {name: partial(finetune, side, tokens, 6, 64) for name, side in names.items()}
        measured = Rounds(sides, rounds)
    rows = [["", "ms a step", "speed"]]
    for name in names:
        measured.require_agreement(name, "Accelerate", "loss", 1e-3)
        rows.append([name, measured.spread(name), f"{measured.speedup(name, 'Accelerate'):.2f}x"])
    print_table("Fine-tuning distilgpt2 in fp32, 2 passes of 64 tokens a step", rows)


def main() -> None:
    parts = [*WORKS, "memory", "finetune"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for part in args.parts or parts:
        if part not in parts:
            parser.error(f"unknown part '{part}'")
        if part in WORKS:
            compare(part, args.rounds)
        elif part == "memory":
            memory()
        else:
            finetuning(args.rounds)


if __name__ == "__main__":
    main()
