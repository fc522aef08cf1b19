"""Runs the fine-tuning example and its peer in Accelerate on the same job."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from harness import ROOT, Result, peer
from published import download


def make_tokens(folder: Path) -> Path:
    """Tokens of the project's own licence, repeated."""
    text, tokens = folder / "text.txt", folder / "tokens.safetensors"
    text.write_text(4 * " ".join((ROOT / "LICENSE").read_text().split()))
    script = ROOT / "examples" / "make_tokens.py"
    subprocess.run([sys.executable, script, download("distilgpt2"), text, tokens], check=True)
    return tokens


def finetune(side: str, tokens: Path, steps: int, context: int, out: Path | None = None) -> Result:
    """The losses, and the median time between steps. `side` is ours, sharded or python."""
    job = [download("distilgpt2"), tokens, "--steps", steps, "--warmup", 5, "--context", context]
    job += ["--batch-size", 1, "--accumulate", 2]
    with tempfile.TemporaryDirectory(dir=tokens.parent) as scratch:
        ours = ["finetune", *job, out or scratch, "--precision=fp32", "--dropout=0", "--in-order"]
        sides = {"ours": ours, "sharded": [*ours, "--sharded"], "python": [*peer("finetune"), *job]}
        command = ["torchrig", "run", "-n", "2", "--", *map(str, sides[side])]
        variables = os.environ | {"OMP_NUM_THREADS": "1"}
        losses, moments = [], []
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as process:
            for line in process.stdout or []:
                if match := re.match(r"step \d+ train/loss (\S+)", line):
                    losses.append(float(match[1]))
                    moments.append(time.perf_counter())
    if process.returncode != 0 or len(losses) != steps:
        sys.exit(f"{' '.join(command)} failed")
    gaps = [later - earlier for earlier, later in pairwise(moments)]
    return {"losses": losses, "loss": losses[-1], "ms": 1000 * statistics.median(gaps)}
