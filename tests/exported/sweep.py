"""./dev sweep [NAME...]: exports models, and compares the C++ module with Python's.

A name is an architecture, or one of PyTorch's suites. The default is all architectures.
With --decompose, a suite's programs go through run_decompositions().
"""

import sys
import tempfile
import warnings
from pathlib import Path

from architectures import IN_CI, OTHERS, assert_matches, export_architecture
from programs import do, run
from suites import SUITES, sweep_suite

# Their Function's backward() is the gradient of its forward().
WITH_FUNCTIONS = ["BLOOM"]


def summary_of(error):
    return " ".join(str(error).split())[:300] or type(error).__name__


def try_one(name, architecture, path, ours):
    """Whether it matches, and what there is to say."""
    try:
        model, _ = export_architecture(architecture, path, ours=ours)
    except Exception as error:
        return False, f"cannot be exported: {summary_of(error)}"
    options = {"use_graph_gradients": True} if name in WITH_FUNCTIONS and not ours else {}
    try:
        assert_matches(architecture, model, path, **options)
    except AssertionError as error:
        return False, f"differs: {summary_of(error)}"
    reason = run(path, do("eval"), do("rows")).steps[1]
    return True, f"matches; {reason or 'rows stay apart'}"


def sweep_architecture(name, architecture, folder):
    matches = []
    for exporter in ("torch", "torchrig"):
        match, remark = try_one(name, architecture, folder / "model.pt2", exporter == "torchrig")
        matches.append(match)
        print(f"{name:20} {exporter:9} {remark}", flush=True)
    return matches


def main():
    warnings.simplefilter("ignore")
    architectures = IN_CI | OTHERS
    names = [name for name in sys.argv[1:] if name != "--decompose"] or list(architectures)
    known = [*architectures, *SUITES]
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"sweep: there is no {unknown[0]}. Choose from: {', '.join(known)}")
    matches = []
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            if name in SUITES:
                matches += sweep_suite(name, Path(folder), "--decompose" in sys.argv)
            else:
                matches += sweep_architecture(name, architectures[name], Path(folder))
    print(f"{sum(matches)} of {len(matches)} match")
    return not all(matches)


if __name__ == "__main__":
    sys.exit(main())
