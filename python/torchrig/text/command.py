"""Turns a published text model into a folder that the server and the examples take."""

from pathlib import Path

from torchrig.errors import ExportError
from torchrig.text import pipelines
from torchrig.text.causal import export_causal
from torchrig.text.description import Description
from torchrig.text.encoder import export_encoder
from torchrig.text.folder import staged
from torchrig.text.source import Source

_LOADERS = {
    "embed": pipelines.load_embedder,
    "rerank": pipelines.load_cross_encoder,
    "classify": pipelines.load_classifier,
}


def export_text_model(name: str, out: Path, task: str | None = None) -> Description:
    """`name` is a model on the hub, or a folder. An error leaves `out` as it was."""
    if Path(name).is_dir() and Path(name).resolve() == out.resolve():
        raise ExportError(f"{out} is the model's own folder. Name another OUT.")
    with staged(out) as folder:
        source = Source(name)
        task = task or source.detect_task()
        if task == "generate":
            description = export_causal(source, folder)
        else:
            description = export_encoder(_LOADERS[task](source), folder)
        (folder / "model.json").write_text(description.to_json(), encoding="utf-8")
    if getattr(source.config, "auto_map", None):
        description.notes.append(
            "The model comes with code of its own, which was not run. The export has "
            f"transformers' {source.config.model_type}, whose answers may differ."
        )
    return description
