"""Visual tokens in shared memory, so that a request carries a few numbers in place of gigabytes.

The memory has no name, and goes when the server and vLLM's worker have both let go of it.
"""

import asyncio
import os
import weakref
from collections import OrderedDict

import torch

from telecine_server.single_flight import SingleFlight

FIELD = "telecine_tokens"

_DTYPES = torch.float32, torch.float16, torch.bfloat16
# Kept between questions, besides the latest video's, which is kept whatever its size.
_IDLE_BYTES = 2**30
_IDLE_COUNT = 64


class SharedTokens:
    def __init__(self, tokens: torch.Tensor) -> None:
        descriptor = os.memfd_create("telecine-tokens")
        weakref.finalize(self, os.close, descriptor)
        self.nbytes = tokens.nbytes
        with open(descriptor, "wb", closefd=False) as file:
            file.write(tokens.cpu().contiguous().view(torch.uint8).numpy().data)
        place = os.getpid(), descriptor, os.fstat(descriptor).st_ino
        self.handle = torch.tensor([*place, *tokens.shape, _DTYPES.index(tokens.dtype)])


def open_shared(handle: torch.Tensor) -> torch.Tensor:
    """In vLLM's worker. Nothing is copied."""
    process, descriptor, inode, rows, width, dtype = handle.tolist()
    with open(f"/proc/{process}/fd/{descriptor}", "rb") as file:  # noqa: PTH123
        if os.fstat(file.fileno()).st_ino != inode:
            raise RuntimeError("the server let go of visual tokens that vLLM still needed")
        path = f"/proc/self/fd/{file.fileno()}"
        return torch.from_file(path, True, rows * width, dtype=_DTYPES[dtype]).view(rows, width)


class SharedTensorPool:
    """Shares each video's tokens once for all its questions."""

    def __init__(self) -> None:
        self._lent = weakref.WeakValueDictionary[str, SharedTokens]()
        self._recent = OrderedDict[str, SharedTokens]()
        self._flights = SingleFlight[SharedTokens]()

    async def lend(self, key: str, tokens: torch.Tensor) -> SharedTokens:
        """Hold on to the result for as long as vLLM may open it."""
        if (shared := self._lent.get(key)) is None:
            async with self._flights.join(
                key, lambda: asyncio.to_thread(SharedTokens, tokens)
            ) as seat:
                shared = self._lent[key] = await seat.result
        self._recent.pop(key, None)
        while len(self._recent) > _IDLE_COUNT or (
            sum(each.nbytes for each in self._recent.values()) > _IDLE_BYTES
        ):
            self._recent.popitem(last=False)
        self._recent[key] = shared
        return shared
