"""What the tests of an installed torchrig share. Their fixtures are in package/conftest.py."""

import os
from pathlib import Path

import processes
import pytest

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("TORCHRIG_BUILD_DIR", ROOT / "build"))

skip_under_sanitizers = pytest.mark.skipif(
    BUILD.name.startswith("build-"), reason="a sanitizer's build"
)


def run(*words, cwd=None, **variables):
    """Returns a command's stdout. It has no LD_LIBRARY_PATH, which a user must not need."""
    command = ["env", "-u", "LD_LIBRARY_PATH", *words]
    return processes.run(command, variables, timeout=1400, cwd=cwd).out
