"""Host memory that another process can map, so that a large tensor reaches it without a copy.

The memory is a memfd, which is freed once every process has closed and unmapped it.
"""

import ctypes
import math
import os
import sys
import weakref
from collections.abc import Sequence

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from telecine_media.memfd import memfd_create
from telecine_server.storage.descriptors import open_file_limit

# Copying a smaller tensor takes milliseconds, which is not worth a descriptor while it is cached.
_LEAST_BYTES = 16 * 2**20
_SHARE_OF_DESCRIPTORS = 0.25

_POPULATE_WRITE = 23  # MADV_POPULATE_WRITE. Linux before 5.14 refuses it, which does no harm.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class MemoryFile:
    """A memfd, which is closed when nothing refers to it."""

    def __init__(self) -> None:
        self.descriptor = memfd_create("telecine-tokens")
        weakref.finalize(self, os.close, self.descriptor)

    def place(self, owner: object, nbytes: int) -> int:
        """Returns the offset of room that lasts as long as its owner."""
        return 0

    def write(self, data: memoryview, offset: int) -> None:
        while data:
            written = os.pwrite(self.descriptor, data, offset)
            data, offset = data[written:], offset + written


_own_files = weakref.WeakSet[MemoryFile]()
_file_of_tensor = WeakTensorKeyDictionary()


def own_file() -> MemoryFile | None:
    """Returns a memfd for one tensor, if the process has descriptors to spare."""
    if len(_own_files) >= _SHARE_OF_DESCRIPTORS * open_file_limit():
        return None
    _own_files.add(file := MemoryFile())
    return file


def shared_empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """As `torch.empty`, but a large tensor gets a memfd of its own, with its pages in place."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _LEAST_BYTES or sys.platform != "linux" or not (file := own_file()):
        return torch.empty(shape, dtype=dtype)
    tensor = map_tensor(file.descriptor, shape, dtype)
    _madvise(tensor.data_ptr(), nbytes, _POPULATE_WRITE)
    _file_of_tensor[tensor] = file
    return tensor


def file_of(tensor: torch.Tensor) -> MemoryFile | None:
    """Returns the memfd that `shared_empty` gave this very tensor."""
    file: MemoryFile | None = _file_of_tensor.get(tensor)
    return file


def map_tensor(descriptor: int, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Maps the start of a file. The tensor holds no descriptor."""
    path = f"/proc/self/fd/{descriptor}"
    return torch.from_file(path, True, math.prod(shape), dtype=dtype).view(*shape)
