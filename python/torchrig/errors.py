class ExportError(RuntimeError):
    """The model does something that a file cannot keep. The message names it, and the cure."""
