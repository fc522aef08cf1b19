"""Writes an output folder so that a server which watches it never sees a partial file."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from torchrig.errors import ExportError

# In the order of their renames. A server finds a model by its program, so that comes last.
FILES = ("config.json", "tokenizer.json", "model.json", "model.pt2")


@contextlib.contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Gives a hidden folder, whose FILES move to `out` if the block ends without an error."""
    target = out.resolve()
    # A rename needs both names on one file system.
    nearest = next(path for path in (target, *target.parents) if path.exists())
    for path in (target / name for name in FILES):
        if path.is_dir():
            raise ExportError(f"{path} is a folder. Move it away, or name another OUT.")
    staging = nearest / f".export-{uuid.uuid4().hex}"
    try:
        staging.mkdir()
    except OSError as error:
        raise ExportError(
            f"Cannot write in {nearest}: {error.strerror}. Name another OUT."
        ) from error
    try:
        yield staging
        for name in FILES:
            with (staging / name).open("rb") as file:
                os.fsync(file.fileno())
        if target.exists():
            for name in FILES:
                (staging / name).replace(target / name)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            staging.rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
