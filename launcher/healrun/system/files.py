"""Reads and writes small files."""

import contextlib
import errno
import os
import stat
import tempfile
from pathlib import Path

from healrun_policies.units import size


def read_small(path: "str | os.PathLike[str]", most: int = 1 << 20) -> bytes:
    """Return the bytes of a plain file. Raise OSError, at once if it is larger than `most`."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:  # a FIFO blocks
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "it is not a plain file")
        if status.st_size > most:
            raise OSError(errno.EFBIG, f"it is larger than {size(most)}")
        return file.read(most)


def write_atomically(path: Path, text: str, sync: bool = False) -> None:
    """Replace the file whole, for its owner alone to read. With `sync` it outlasts a power cut. Raise OSError."""
    descriptor, partial = tempfile.mkstemp(".part", f".{path.stem}-", path.parent)
    try:
        with open(descriptor, "w") as file:
            file.write(text)
            if sync:
                file.flush()
                os.fsync(descriptor)
        os.replace(partial, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise


def stamp_of(path: str) -> tuple[int, int] | None:
    """Return the size and mtime, one of which changes when the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
