"""The optimizer's step, mixed precision, and walks of a module, on one thread."""

import argparse
from functools import partial

from harness import Peer, Rounds, Side, peer, print_processor, print_table, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print_processor()
    on_one_thread = partial(run, OMP_NUM_THREADS="1")
    sides: dict[str, Side] = {
        part: partial(on_one_thread, ["bench", "optim", part])
        for part in ("step", "precision", "walk")
    }
    measured = Rounds(sides | {"python": Peer(partial(on_one_thread, peer("optim")))}, rounds)

    rows = [["", "torchrig", "stock LibTorch", "speed", "Python, fused", "speed"]]
    for size, title in (("large", "8 tensors of 1M"), ("small", "300 tensors of 256")):
        stock = measured.median("step", f"{size} stock") / measured.median("step", size)
        rows.append([title, measured.spread("step", size)])
        rows[-1] += [measured.spread("step", f"{size} stock"), f"{stock:.1f}x"]
        rows[-1] += [
            measured.spread("python", size),
            f"{measured.speedup('step', 'python', size):.2f}x",
        ]
    print_table("One AdamW step, ms", rows)

    rows = [["fp32", "bf16"], [measured.spread("precision", name) for name in ("fp32", "bf16")]]
    print_table("A training step of the MLP 784-256-256-10, batch 64, ms", rows)

    rows = [["", "10,000 tensors", "100,000 tensors", "ratio"]]
    for walk in ("count", "name", "move"):
        keys = [f"{walk} {tensors}" for tensors in (10_000, 100_000)]
        few, many = (measured.median("walk", key) for key in keys)
        rows.append([walk, *(measured.spread("walk", key) for key in keys), f"{many / few:.1f}"])
    print_table("Walks of a module, ms", rows)


if __name__ == "__main__":
    main()
