"""Training steps on two cores, or on the device of TORCHRIG_TEST_DEVICE, against tuned Python."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from finetuning import export_model, finetune, write_text
from full_sharding import JOBS, full_sharding
from harness import (
    DEVICE,
    ROOT,
    Peer,
    Result,
    Rounds,
    Side,
    count_gpus,
    has_packages,
    peer,
    print_processor,
    print_table,
    run,
    tolerance,
)

WORKS = {
    "mlp": ("MLP 784-256-256-10, batch 64", 400),
    "wide": ("MLP 1024-2048-2048-1024, batch 32", 25),
    "cnn": ("The demo's CNN, 8x8 pixels, batch 32", 300),
    "transformer": ("Transformer, 4 layers of width 256, 4 sequences of 32", 25),
    "resnet18": ("ResNet-18, 8 images of 224x224 pixels, channels last", 3),
    "cnn28": ("The demo's CNN, 28x28 pixels, batch 32", 100),
    "gpt2": ("distilgpt2 with generated weights, 2 sequences of 256", 3),
}
PEER_PACKAGES = {"resnet18": ["timm"], "gpt2": ["transformers"]}
# The title, and the ranks, tokens and steps.
FINETUNES = {
    "finetune": ("two ranks, 2 passes of 64 tokens", 2, 64, 5),
    "finetune-alone": ("one process of two threads, 2 passes of 64 tokens", 1, 64, 5),
    "finetune-512": ("two ranks, 2 passes of 512 tokens", 2, 512, 3),
}
COMPILED = "torch.compile"
on_two_ranks = partial(run, ranks=2, OMP_NUM_THREADS="1")


def measure(sides: dict[str, Side], args: argparse.Namespace) -> Rounds:
    """A run of torch.compile beforehand fills its cache, and shows whether it works here."""
    compiled = sides[COMPILED]
    try:
        if args.no_compile:
            del sides[COMPILED]
        elif isinstance(compiled, Peer):
            compiled.measure()
    except SystemExit as failure:
        print(f"\n{COMPILED} is left out: {str(failure).strip().splitlines()[-1]}")
        del sides[COMPILED]
    return Rounds(sides, args.rounds)


def print_sides(title: str, measured: Rounds) -> None:
    """The first side is the peer that the others are compared with."""
    sides = list(measured.results)
    rows = [["", "ms a step", "speed", "peak MiB" if DEVICE == "cpu" else "peak MiB, host"]]
    for side in sides:
        name = ", ".join(filter(None, (side, measured.allocator(side))))
        speed, peak = measured.speedup(side, sides[0]), measured.median(side, "peak_mib")
        rows.append([name, measured.spread(side), f"{speed:.2f}x", f"{peak:.0f}"])
    print_table(title, rows)


def compare(work: str, args: argparse.Namespace) -> None:
    title, steps = WORKS[work]
    if not has_packages(title, *PEER_PACKAGES.get(work, [])):
        return
    launch = on_two_ranks
    if DEVICE == "cuda":
        ranks = min(2, count_gpus())
        title, steps = f"{title}, on {ranks} of the GPUs", max(steps, 100)
        launch = partial(run, ranks=ranks)

    def ours(mode: str, transport: str = "auto") -> Side:
        return partial(launch, ["bench", "train", work, mode, steps], TORCHRIG_TRANSPORT=transport)

    def python(mode: str) -> Side:
        return Peer(partial(launch, [*peer("train"), work, mode, steps]))

    # Python cannot synchronise BatchNorm on the CPU, so its equal is our run without that.
    synchronised = "torchrig, synchronised BatchNorm"
    sides = {
        "Python DDP": python("ddp"),
        COMPILED: python("compiled"),
        "torchrig": ours("local-bn"),
    }
    if work.startswith(("cnn", "resnet")):
        sides[synchronised] = ours("ddp")
    else:
        sides["torchrig, sharded"] = ours("sharded")
    if args.more:
        sides["torchrig on Gloo"] = ours("local-bn", "gloo")
        sides["ZeroRedundancyOptimizer"] = python("zero")
        sides["no communication"] = ours("alone")
    measured = measure(sides, args)
    for side in sides.keys() - {synchronised, "no communication"}:
        measured.require_agreement(side, "Python DDP", "loss", tolerance(work))
    print_sides(title, measured)


def memory() -> None:
    growth = on_two_ranks(["bench", "train", "cnn", "ddp", 10_000])["growth_mib"]
    print(f"\nOver 10,000 steps of the CNN, rank 0's memory changes by {growth:+.1f} MiB.")
    quarters = on_two_ranks(["bench", "train", "lengths", "ddp", 2000])["quarters_mib"]
    print(
        "Over 2,000 steps of a language model on 4 to 400 tokens, it peaks in each quarter at "
        f"{', '.join(f'{peak:.0f}' for peak in quarters)} MiB."
    )


def finetuning(part: str, args: argparse.Namespace) -> None:
    title, ranks, context, steps = FINETUNES[part]
    with tempfile.TemporaryDirectory(dir=ROOT / ".dev") as folder:
        text = write_text(Path(folder))

        def side(name: str, /, **variables: str) -> Result:
            return finetune(name, text, steps, context, None, ranks, "distilgpt2", **variables)

        sides: dict[str, Side] = {
            "Accelerate": Peer(partial(side, "python")),
            COMPILED: Peer(partial(side, "compiled")),
            "torchrig": partial(side, "ours"),
        }
        if part == "finetune":
            sides["torchrig, sharded"] = partial(side, "sharded")
            export_model(Path(folder))
            sides["torchrig, exported"] = partial(side, "exported")
        measured = measure(sides, args)
    for name in sides:
        measured.require_agreement(name, "Accelerate", "loss", 1e-3)
    print_sides(f"Fine-tuning distilgpt2 in fp32: {title}", measured)
    if "torchrig, exported" in sides:
        speed = measured.speedup("torchrig, exported", "torchrig")
        print(f"\nThe exported program has {speed:.2f} times the speed of the C++ model.")


def recomputing(args: argparse.Namespace) -> None:
    title, ranks, context, steps = FINETUNES["finetune-512"]
    with tempfile.TemporaryDirectory(dir=ROOT / ".dev") as folder:
        text = write_text(Path(folder))
        sides = {"kept": "ours", "recomputed": "recomputed"}
        measured = Rounds(
            {
                name: partial(finetune, side, text, steps, context, None, ranks)
                for name, side in sides.items()
            },
            args.rounds,
        )
    measured.require_agreement("recomputed", "kept", "loss", 0)
    print_sides(f"Fine-tuning distilgpt2 with each block recomputed: {title}", measured)
    rows = [["", "held for backward, MiB", "at the peak, MiB"]]
    for name, mode in ("kept", "keep"), ("recomputed", "recompute"):
        result = run(["bench", "train", "activations", mode, context], OMP_NUM_THREADS="1")
        rows.append([name, f"{result['held_mib']:.0f}", f"{result['peak_mib']:.0f}"])
    print_table(f"The blocks' activations in a pass of {context} tokens", rows)


def main() -> None:
    parts = [*FINETUNES, *WORKS, *JOBS, "recompute", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"{', '.join(parts)}; by default all but gpt2")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-compile", action="store_true", help=f"leave {COMPILED} out")
    parser.add_argument(
        "--more", action="store_true", help="add Gloo, ZeRO, and ranks that train apart"
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown part '{unknown.pop()}'")
    if DEVICE != "cpu" and not (args.parts and set(args.parts) <= WORKS.keys()):
        parser.error(f"on a device, name some of {', '.join(WORKS)}")
    print_processor()
    for part in args.parts or [part for part in parts if part != "gpt2"]:
        if part in WORKS:
            compare(part, args)
        elif part in FINETUNES:
            finetuning(part, args)
        elif part in JOBS:
            full_sharding(part, args.rounds)
        elif part == "recompute":
            recomputing(args)
        else:
            memory()


if __name__ == "__main__":
    main()
