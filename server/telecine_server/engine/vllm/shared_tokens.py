"""Visual tokens in shared memory, so that a request carries a few numbers in place of gigabytes.

A large tensor is made in a memfd of its own, which the worker maps. Any other is copied into one,
as long as the server has descriptors to spare. Further tensors share one memfd, and the worker
copies them out of it.
"""

import asyncio
import ctypes
import mmap
import os
import weakref
from collections import OrderedDict
from typing import BinaryIO

import torch

from telecine_server.single_flight import SingleFlight
from telecine_server.storage.shared_memory import MemoryFile, file_of, map_tensor, own_file

# The key of a handle among the fields of vLLM's multimodal item.
HANDLE_FIELD = "telecine_tokens"

_DTYPES = torch.float32, torch.float16, torch.bfloat16
# How much the pool keeps for later questions. It also keeps the latest video, whatever its size.
_IDLE_BYTES = 2**30
_IDLE_COUNT = 64

# In an arena this byte comes before each tensor. It reads as zero once the tensor is freed.
_IN_USE = b"\1"
_PUNCH_HOLE = 0x03  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE
_fallocate = ctypes.CDLL(None).fallocate
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64

_FREED = "the server let go of visual tokens that vLLM still needed"


class Arena(MemoryFile):
    """A sparse memfd for any number of tensors. Offsets are never reused, and none is zero."""

    def __init__(self) -> None:
        super().__init__()
        self._end = 0

    def place(self, owner: object, nbytes: int) -> int:
        start, length = self._end, len(_IN_USE) + nbytes
        length += -length % mmap.PAGESIZE
        self._end += length
        weakref.finalize(owner, self._free, start, length).atexit = False
        self.write(memoryview(_IN_USE), start)
        return start + len(_IN_USE)

    def _free(self, start: int, length: int) -> None:
        _fallocate(self.descriptor, _PUNCH_HOLE, start, length)


class SharedTokens:
    """One tensor in shared memory, with a `handle` that another process can open."""

    def __init__(self, tokens: torch.Tensor, file: MemoryFile) -> None:
        """Only reserves the memory, which `fill` then writes."""
        self.nbytes, self._file = tokens.nbytes, file
        self._offset = file.place(self, self.nbytes)
        location = os.getpid(), file.descriptor, os.fstat(file.descriptor).st_ino, self._offset
        self.handle = torch.tensor([*location, *tokens.shape, _DTYPES.index(tokens.dtype)])

    def fill(self, tokens: torch.Tensor) -> None:
        self._file.write(_bytes_of(tokens.cpu().contiguous()), self._offset)


def open_shared(handle: torch.Tensor) -> torch.Tensor:
    """Returns the tensor that a handle names. vLLM's worker calls this."""
    process, descriptor, inode, offset, rows, width, dtype = handle.tolist()
    with open(f"/proc/{process}/fd/{descriptor}", "rb") as file:  # noqa: PTH123
        if os.fstat(file.fileno()).st_ino != inode:
            raise RuntimeError(_FREED)
        if offset:
            return _copy_from_arena(file, offset, torch.empty(rows, width, dtype=_DTYPES[dtype]))
        return map_tensor(file.fileno(), (rows, width), _DTYPES[dtype])


def _copy_from_arena(file: BinaryIO, offset: int, tokens: torch.Tensor) -> torch.Tensor:
    """vLLM caches a tensor after its request has ended, when a mapping would turn to zeros."""
    file.seek(offset)
    file.readinto(_bytes_of(tokens))  # type: ignore[attr-defined]
    if os.pread(file.fileno(), len(_IN_USE), offset - len(_IN_USE)) != _IN_USE:
        raise RuntimeError(_FREED)
    return tokens


def _bytes_of(tokens: torch.Tensor) -> memoryview:
    return tokens.flatten().view(torch.uint8).numpy().data


class SharedTensorPool:
    """Shares each video's tokens, with at most one copy for all of its questions."""

    def __init__(self) -> None:
        self._alive = weakref.WeakValueDictionary[str, SharedTokens]()
        self._recent = OrderedDict[str, SharedTokens]()
        self._flights = SingleFlight[SharedTokens]()
        self._arena: weakref.ref[Arena] | None = None

    async def share(self, key: str, tokens: torch.Tensor) -> SharedTokens:
        """The caller must keep the result for as long as vLLM may open it."""
        if file := file_of(tokens):
            return SharedTokens(tokens, file)
        shared = self._alive.get(key)
        if shared is None:
            async with self._flights.join(key, lambda: self._copy(tokens)) as flight:
                shared = self._alive[key] = await flight.result
        self._recent.pop(key, None)
        while len(self._recent) > _IDLE_COUNT or (
            sum(each.nbytes for each in self._recent.values()) > _IDLE_BYTES
        ):
            self._recent.popitem(last=False)
        self._recent[key] = shared
        return shared

    async def _copy(self, tokens: torch.Tensor) -> SharedTokens:
        shared = SharedTokens(tokens, self._next_file())
        await asyncio.to_thread(shared.fill, tokens)
        return shared

    def _next_file(self) -> MemoryFile:
        if file := own_file():
            return file
        arena = self._arena() if self._arena else None
        if not arena:
            self._arena = weakref.ref(arena := Arena())
        return arena
