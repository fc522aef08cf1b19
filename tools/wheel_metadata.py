"""Gives the wheel its dependencies. pyproject.toml names this module."""

import importlib.metadata
from collections.abc import Mapping


def dynamic_metadata(
    _settings: Mapping[str, object], _project: Mapping[str, object]
) -> dict[str, list[str]]:
    """LibTorch has no stable C++ ABI, so the wheel needs the minor version that built it."""
    major, minor, *_ = importlib.metadata.version("torch").split(".")
    # torch warns without NumPy, but does not ask for it.
    return {"dependencies": [f"torch=={major}.{minor}.*", "numpy"]}


def dynamic_wheel(_settings: Mapping[str, object]) -> dict[str, bool]:
    return {"dependencies": True}
