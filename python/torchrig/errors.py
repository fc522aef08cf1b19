class ExportError(RuntimeError):
    """The model does something that a file cannot keep. The message names it, and the cure."""


def summary_of(error: BaseException) -> str:
    """The first line of its message, as a sentence."""
    line = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip()
    return line if line.endswith(".") else f"{line}."
