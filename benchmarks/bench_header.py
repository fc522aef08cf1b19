"""What torchrig.h adds to the compile time of a file that has torch/torch.h."""

import argparse
import json
import os
import resource
import shlex
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from harness import Result, Rounds, print_table

TORCH = "#include <torch/torch.h>\n"
SOURCES = {"torch/torch.h": TORCH, "with torchrig.h": TORCH + "#include <torchrig/torchrig.h>\n"}


def compiler_and_flags() -> list[str]:
    """Those of an example in this build."""
    commands = Path(os.environ["TORCHRIG_BUILD_DIR"]) / "compile_commands.json"
    unit = next(u for u in json.loads(commands.read_text()) if "finetune" in Path(u["file"]).name)
    words = shlex.split(unit["command"])
    return words[: words.index("-o")]


def compile_time(source: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "a.cpp").write_text(source)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([*compiler_and_flags(), "-c", "a.cpp"], cwd=folder, check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return {"s": after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    sides = {name: partial(compile_time, source) for name, source in SOURCES.items()}
    measured = Rounds(sides, parser.parse_args().rounds)
    added = measured.speedup("torch/torch.h", "with torchrig.h", "s") - 1
    times = [measured.spread(side, "s") for side in sides]
    print_table(
        "Compiling, seconds of processor time", [[*sides, "added"], [*times, f"{added:+.0%}"]]
    )


if __name__ == "__main__":
    main()
