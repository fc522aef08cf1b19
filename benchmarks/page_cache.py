"""Puts files into the page cache, or takes them out. Neither needs root."""

import os
from pathlib import Path


def set_cached(path: Path, cached: bool) -> None:
    with path.open("rb", buffering=0) as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        buffer = bytearray(1 << 24)
        while cached and file.readinto(buffer):
            pass
