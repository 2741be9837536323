"""Visual tokens in shared memory, so that a request carries a few numbers in place of gigabytes.

The memory is a memfd, so it is freed once the server and vLLM's worker have both closed it.
"""

import asyncio
import os
import weakref
from collections import OrderedDict

import torch

from telecine_server.single_flight import SingleFlight

# The key of a handle among the fields of vLLM's multimodal item.
HANDLE_FIELD = "telecine_tokens"

_DTYPES = torch.float32, torch.float16, torch.bfloat16
# How much the pool keeps for later questions. It also keeps the latest video, whatever its size.
_IDLE_BYTES = 2**30
_IDLE_COUNT = 64


class SharedTokens:
    """A copy of one tensor in shared memory, with a `handle` that another process can open."""

    def __init__(self, tokens: torch.Tensor) -> None:
        descriptor = os.memfd_create("telecine-tokens")
        weakref.finalize(self, os.close, descriptor)
        self.nbytes = tokens.nbytes
        with open(descriptor, "wb", closefd=False) as file:
            file.write(tokens.cpu().contiguous().view(torch.uint8).numpy().data)
        location = os.getpid(), descriptor, os.fstat(descriptor).st_ino
        self.handle = torch.tensor([*location, *tokens.shape, _DTYPES.index(tokens.dtype)])


def open_shared(handle: torch.Tensor) -> torch.Tensor:
    """Maps the tensor that a handle names, with no copy. vLLM's worker calls this."""
    process, descriptor, inode, rows, width, dtype = handle.tolist()
    with open(f"/proc/{process}/fd/{descriptor}", "rb") as file:  # noqa: PTH123
        if os.fstat(file.fileno()).st_ino != inode:
            raise RuntimeError("the server let go of visual tokens that vLLM still needed")
        path = f"/proc/self/fd/{file.fileno()}"
        return torch.from_file(path, True, rows * width, dtype=_DTYPES[dtype]).view(rows, width)


class SharedTensorPool:
    """Copies each video's tokens to shared memory once, for all of its questions."""

    def __init__(self) -> None:
        self._alive = weakref.WeakValueDictionary[str, SharedTokens]()
        self._recent = OrderedDict[str, SharedTokens]()
        self._flights = SingleFlight[SharedTokens]()

    async def share(self, key: str, tokens: torch.Tensor) -> SharedTokens:
        """Returns the shared copy. The caller must keep it for as long as vLLM may open it."""
        shared = self._alive.get(key)
        if shared is None:
            async with self._flights.join(
                key, lambda: asyncio.to_thread(SharedTokens, tokens)
            ) as flight:
                shared = self._alive[key] = await flight.result
        self._recent.pop(key, None)
        while len(self._recent) > _IDLE_COUNT or (
            sum(each.nbytes for each in self._recent.values()) > _IDLE_BYTES
        ):
            self._recent.popitem(last=False)
        self._recent[key] = shared
        return shared
