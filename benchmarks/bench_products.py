"""torchrig's matrix products against LibTorch's, on this machine, whatever its processor."""

import argparse
import statistics
from collections.abc import Callable

from harness import Result, print_processor, print_table, run


def measure(part: str, threads: int, rounds: int) -> list[tuple[Result, ...]]:
    """For each case, its result in each round."""
    variables = {"OMP_NUM_THREADS": str(threads), "TORCHRIG_KERNELS": "torchrig"}
    runs = [run(["bench", "products", part], 0, **variables)["cases"] for _ in range(rounds)]
    return list(zip(*runs, strict=True))


def median(case: tuple[Result, ...], figure: Callable[[Result], float]) -> float:
    return statistics.median(map(figure, case))


def speed(case: tuple[Result, ...]) -> float:
    return median(case, lambda r: r["stock"] / r["ours"])


def shape(case: tuple[Result, ...]) -> str:
    return " x ".join(map(str, case[0]["shape"]))


def layers(rounds: int) -> None:
    rows = [["rows x in x out", "LibTorch", "torchrig", "speed", "roofline", "share of it"]]
    for case in measure("layers", 1, rounds):
        for result in case:
            result["roof"] = max(result["peak"], result["memory"])
        stock, ours, roof = (
            f"{statistics.median(r['flops'] / r[side] / 1e6 for r in case):.0f}"
            for side in ("stock", "ours", "roof")
        )
        share = median(case, lambda r: r["roof"] / r["ours"])
        rows.append([shape(case), stock, ours, f"{speed(case):.2f}x", roof, f"{share:.0%}"])
    print_table("A layer's forward product, dX and dW together, in GFLOP/s on one thread", rows)


def sweep(part: str, title: str, rounds: int, threads: list[int]) -> None:
    rows = [["threads", "fastest", "median", "under 0.95x", "slowest"]]
    for count in threads:
        cases = sorted(measure(part, count, rounds), key=speed)
        speeds = list(map(speed, cases))
        rows.append([str(count), f"{speeds[-1]:.2f}x", f"{statistics.median(speeds):.2f}x"])
        rows[-1].append(str(sum(value < 0.95 for value in speeds)))
        rows[-1].append(f"{speeds[0]:.2f}x, {cases[0][0]['kind']} of {shape(cases[0])}")
    print_table(f"Speed against LibTorch over {len(cases)} {title}", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="for the sweep")
    args = parser.parse_args()
    print_processor()
    layers(args.rounds)
    sweep("sweep", "products", args.rounds, args.threads)
    sweep("convolutions", "backward passes of a convolution", args.rounds, args.threads)


if __name__ == "__main__":
    main()
