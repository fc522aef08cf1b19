"""Starts the compiled command that a wheel holds, on the LibTorch of the torch package."""

import importlib.metadata
import importlib.util
import os
import re
import signal
import sys
from pathlib import Path
from typing import NoReturn

PACKAGE = Path(__file__).resolve().parent
PROGRAM = PACKAGE / "bin" / "torchrig"


def _refuse(message: str) -> NoReturn:
    print(f"torchrig: {message}", file=sys.stderr)
    sys.exit(2)


def _minor_version(text: str) -> str:
    return ".".join(re.findall(r"\d+", text)[:2])


def _torch_folder() -> Path:
    """LibTorch has no stable C++ ABI, and on another version the program may not even load."""
    requirements = importlib.metadata.requires("torchrig") or []
    needed = _minor_version(next(line for line in requirements if line.startswith("torch==")))
    cure = f'Run: {sys.executable} -m pip install "torch=={needed}.*"'
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        _refuse(f"This wheel needs torch {needed}, which is not installed. {cure}")
    found = importlib.metadata.version("torch")
    if _minor_version(found) != needed:
        _refuse(
            f"This wheel needs torch {needed}, but {found} is installed. {cure}\n"
            "To keep your torch, build torchrig for it, as docs/install.md says."
        )
    return Path(spec.origin).resolve().parent


def become_command(arguments: list[str]) -> NoReturn:
    """Replaces this process, so that its signals and its exit status are the program's own."""
    if not PROGRAM.exists():
        _refuse(
            "This package has only the exporter: torchrig export NAME_OR_FOLDER OUT. For the other "
            "commands, install the wheel, as docs/install.md says."
        )
    torch = _torch_folder()
    # The program looks beside this package. An environment may see the torch of its parent.
    if torch.parent != PACKAGE.parent:
        folders = [str(torch / "lib"), os.environ.get("LD_LIBRARY_PATH")]
        os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    # Python ignores these, and exec would pass that on.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(PROGRAM, [str(PROGRAM), *arguments])
    except OSError as error:
        _refuse(f"Cannot start {PROGRAM}: {error.strerror}. Install the wheel again.")
