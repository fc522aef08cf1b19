"""Time to a model's first output after a switch, against Python and against loading first."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from harness import ROOT, Peer, Rounds, Side, peer, print_processor, print_table, run

MODELS = {"resnet50": "ResNet-50", "bert": "BERT base", "distilgpt2": "distilgpt2"}
WAYS = {
    "load, then run": "load, then run",
    "Python": "Python, mapped",
    "published": "pool, safetensors",
    "pack": "pool, pack",
    "mapped pack": "pool, mapped pack",
}


def side_of(way: str) -> str:
    return "python" if way == "Python" else "ours"


def print_model(title: str, measured: Rounds) -> None:
    rows = [["", "cold, ms", "speed", "warm, ms", "speed"]]
    for way, label in {**WAYS, "read": "reading the pack alone"}.items():
        rows.append([label])
        for cache in ("cold", "warm"):
            key = f"{way} {cache}"
            speed = measured.median("python", f"Python {cache}") / measured.median(
                side_of(way), key
            )
            rows[-1] += [
                measured.spread(side_of(way), key),
                "" if way == "read" else f"{speed:.2f}x",
            ]
    print_table(title, rows)
    ours = measured.results["ours"][""]
    cold = statistics.median(r["pack cold"] / max(r["resident"], r["read cold"]) for r in ours)
    warm = statistics.median(r["pack warm"] / (r["resident"] + r["read warm"]) for r in ours)
    print(
        f"\nResident: {measured.spread('ours', 'resident')} ms, and "
        f"{measured.median('ours', 'pool ratio') - 1:+.1%} through the pool. A cold pack takes "
        f"{cold:.2f} times the larger of reading and running, and a warm one {warm:.2f} times "
        "their sum."
    )


def draw(results: dict[str, Rounds], path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "torchrig", "font.size": 9})
    figure, grid = plt.subplots(
        2, len(results), figsize=(9, 3.8), sharey=True, sharex="col", layout="tight"
    )
    for row, cache in zip(grid, ("cold", "warm"), strict=True):
        for axes, (title, measured) in zip(row, results.items(), strict=True):
            times = [measured.median(side_of(way), f"{way} {cache}") for way in WAYS]
            bars = axes.barh(list(WAYS.values()), times, color=["#aaa"] * 2 + ["#2a6fbb"] * 3)
            axes.bar_label(bars, fmt="%.0f", padding=2)
            axes.axvline(measured.median("ours", "resident"), color="black", linestyle=":")
            axes.set_title(f"{title}, {cache} cache")
            axes.margins(x=0.15)
            axes.spines[["top", "right"]].set_visible(False)
    grid[0][0].invert_yaxis()
    figure.supxlabel("ms to the first output (dotted: the resident model)", size=9)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
    print(f"\nThe chart is {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, default=ROOT / "docs" / "switch.svg")
    parser.add_argument("--folder", type=Path, default=ROOT / ".dev", help="on the disk to test")
    args = parser.parse_args()
    print_processor()
    results = {}
    for name, title in MODELS.items():
        if name == "bert" and not hasattr(torch.jit, "trace"):
            print(f"\n{title} is left out: this PyTorch writes no TorchScript.")
            continue
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            run([*peer("switch"), "prepare", name, folder])
            sides: dict[str, Side] = {
                "ours": partial(run, ["bench_switch", name, folder]),
                "python": Peer(partial(run, [*peer("switch"), "measure", name, folder])),
            }
            results[title] = Rounds(sides, args.rounds)
            results[title].require_agreement("ours", "python", "mean", 1e-4)
            print_model(title, results[title])
            if name == "resnet50":
                pool = run(["bench_switch", "pool", folder])
    print(
        f"\nWhile ResNet-18 trains, a request starts after {pool['delay']:.3f} ms, and at worst "
        f"{pool['worst delay']:.3f} ms.\n21 copies of ResNet-50 in {pool['arena_mib']} MiB take "
        f"{pool['used_mib']:.0f} MiB above the idle process; activations are "
        f"{pool['activations_mib']:.0f} MiB."
    )
    draw(results, args.chart)


if __name__ == "__main__":
    main()
