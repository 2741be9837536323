"""Files in memory with no name, so that none is left behind however their processes end."""

import ctypes
import os
import sys
import tempfile

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_LIBC = ctypes.CDLL(None, use_errno=True)


def memfd_create(label: str) -> int:
    """Returns a descriptor. Portable builds of Python, such as conda's, lack the one in `os`."""
    if sys.platform != "linux":  # Only the client runs there.
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    descriptor: int = _LIBC.memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor
