"""Exports a PyTorch model for torchrig, with its methods, its modes and its gradients."""

from typing import TYPE_CHECKING

from torchrig.errors import ExportError

if TYPE_CHECKING:
    from torchrig.exporter import export

# CMake, both pyproject.toml files and the conda recipe read the version here.
__version__ = "0.4.0"
__all__ = ["ExportError", "export"]


def __getattr__(name: str) -> object:
    """Importing torch takes seconds, which the command needs only for exporting."""
    if name == "export":
        from torchrig.exporter import export

        return export
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), "export"]
