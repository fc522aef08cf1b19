"""./dev sweep [NAME...]: exports each architecture, and compares the C++ module with Python's."""

import sys
import tempfile
import warnings
from pathlib import Path

from architectures import IN_CI, OTHERS, assert_matches, export_architecture


def summary_of(error):
    return " ".join(str(error).split())[:300] or type(error).__name__


def try_one(architecture, path):
    """Whether it matches, and what there is to say."""
    for training in (True, False):
        try:
            model, _ = export_architecture(architecture, path, training)
            break
        except Exception as error:
            if not training:
                return False, f"PyTorch cannot export it: {summary_of(error)}"
    try:
        assert_matches(architecture, model, path)
    except AssertionError as error:
        return False, f"differs: {summary_of(error)}"
    return True, "matches" if training else "matches; PyTorch exports it only in eval mode"


def main():
    warnings.simplefilter("ignore")
    architectures = IN_CI | OTHERS
    names = sys.argv[1:] or list(architectures)
    if unknown := [name for name in names if name not in architectures]:
        sys.exit(f"sweep: there is no {unknown[0]}. Choose from: {', '.join(architectures)}")
    matching = 0
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            matches, remark = try_one(architectures[name], Path(folder, "model.pt2"))
            matching += matches
            print(f"{name:20} {remark}", flush=True)
    print(f"{matching} of {len(names)} match")
    return matching < len(names)


if __name__ == "__main__":
    sys.exit(main())
