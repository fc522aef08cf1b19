"""Exports a PyTorch model for torchrig, with its methods, its modes and its gradients."""

from torchrig.errors import ExportError
from torchrig.exporter import export

__all__ = ["ExportError", "export"]
