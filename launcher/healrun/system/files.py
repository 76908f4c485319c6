"""Reads files that ought to be small, and refuses at once one that is not."""

import errno
import os
import stat

from healrun_policies.units import size


def read_small(path: "str | os.PathLike[str]", most: int = 1 << 20) -> bytes:
    """Raises OSError."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:  # a FIFO blocks
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "it is not a plain file")
        if status.st_size > most:
            raise OSError(errno.EFBIG, f"it is larger than {size(most)}")
        return file.read(most)
