"""torchrig export NAME_OR_FOLDER OUT."""

import argparse
import importlib.util
import logging
import os
import signal
import sys
import warnings
from pathlib import Path

from torchrig.errors import ExportError, summary_of
from torchrig.text import INSTALL_CURE, TASKS


def _parser() -> argparse.ArgumentParser:
    about = "Exports a text model from transformers or sentence-transformers, with its tokenizer."
    parser = argparse.ArgumentParser(prog="torchrig export", description=about)
    parser.add_argument("name", metavar="NAME_OR_FOLDER", help="a model on the hub, or a folder")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
    parser.add_argument("--task", choices=TASKS, help="by default, what the model's files say")
    return parser


def _export(args: argparse.Namespace) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ExportError(f"The package transformers is missing. {INSTALL_CURE}")
    from torchrig.text.command import export_text_model

    result = export_text_model(args.name, args.out, args.task)
    for note in result.notes:
        print(f"note: {note}", file=sys.stderr)
    print(f"Wrote {args.out}: {result.task}, up to {result.max_length} tokens.")


def run(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    try:
        _export(args)
    except Exception as error:
        if os.environ.get("TORCHRIG_DEBUG"):
            raise
        cure = "" if isinstance(error, ExportError) else " TORCHRIG_DEBUG=1 shows where."
        print(f"torchrig export: {summary_of(error)}{cure}", file=sys.stderr)
        return 1
    return 0


def prepare_process() -> None:
    if not os.environ.get("TORCHRIG_DEBUG"):
        logging.disable(logging.CRITICAL)
        warnings.simplefilter("ignore")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Unwinding removes the unfinished folder.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
