"""Time to a model's first output after a switch, against Python and against loading first."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

from harness import (
    DEVICE,
    ROOT,
    Peer,
    Result,
    Rounds,
    Side,
    has_packages,
    peer,
    print_processor,
    print_table,
    run,
    tolerance,
)

MODELS = {"resnet50": "ResNet-50", "bert": "BERT base", "distilgpt2": "distilgpt2"}
WAYS = {
    "load, then run": "load, then run",
    "Python": "Python, mapped",
    "published": "pool, safetensors",
    "pack": "pool, pack",
}
if DEVICE == "cpu":
    WAYS["mapped pack"] = "pool, mapped pack"
else:
    WAYS |= {"Python, host memory": "Python, host memory", "host memory": "pool, host memory"}


def side_of(way: str) -> str:
    return "python" if way.startswith("Python") else "ours"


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


def print_pool(pool: Result) -> None:
    print(
        f"\nWhile ResNet-18 trains, a request starts after {pool['delay']:.3f} ms, and at worst "
        f"{pool['worst delay']:.3f} ms."
    )
    if DEVICE == "cpu":
        print(
            f"21 copies of ResNet-50 in {pool['arena_mib']} MiB take {pool['used_mib']:.0f} MiB "
            f"above the idle process; activations are {pool['activations_mib']:.0f} MiB."
        )


def draw(results: dict[str, Rounds], path: Path) -> None:
    import matplotlib.pyplot as plt

    colors = ["#2a6fbb" if label.startswith("pool") else "#aaa" for label in WAYS.values()]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "torchrig", "font.size": 9})
    figure, grid = plt.subplots(
        2, len(results), figsize=(9, 3.8), sharey=True, sharex="col", squeeze=False, layout="tight"
    )
    for row, cache in zip(grid, ("cold", "warm"), strict=True):
        for axes, (title, measured) in zip(row, results.items(), strict=True):
            times = [measured.median(side_of(way), f"{way} {cache}") for way in WAYS]
            bars = axes.barh(list(WAYS.values()), times, color=colors)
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
    parser.add_argument("--chart", type=Path, help="docs/switch.svg, unless --generated")
    parser.add_argument("--folder", type=Path, default=ROOT / ".dev", help="on the disk to test")
    parser.add_argument("--generated", action="store_true", help="use random weights, and no BERT")
    args = parser.parse_args()
    if DEVICE != "cpu" and not args.generated:
        parser.error("on a device, add --generated")
    print_processor()
    results = {}
    for name, title in MODELS.items():
        if name == "bert" and args.generated:
            continue
        if not has_packages(title, "safetensors", "timm" if name == "resnet50" else "transformers"):
            continue
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            run([*peer("switch"), "generate" if args.generated else "prepare", name, folder])
            sides: dict[str, Side] = {
                "ours": partial(run, ["bench", "switch", name, folder]),
                "python": Peer(partial(run, [*peer("switch"), "measure", name, folder])),
            }
            results[title] = Rounds(sides, args.rounds)
            results[title].require_agreement("ours", "python", "mean", tolerance(name))
            print_model(title, results[title])
            if name == "resnet50":
                print_pool(run(["bench", "switch", "pool", folder]))
    if results and (args.chart or not args.generated):
        draw(results, args.chart or ROOT / "docs" / "switch.svg")


if __name__ == "__main__":
    main()
