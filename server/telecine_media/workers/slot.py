"""Passes one array at a time from a worker to the server, through memory that both can see.

The worker writes and sends a description. The server copies the array out and acknowledges.
"""

import mmap
import os
import tempfile
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Description = dict[str, Any]


def anonymous_file() -> int:
    """Memory with no name, so that none is left behind however the processes end."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("telecine-frames")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Slot:
    """Either end, for arrays in host memory."""

    def __init__(self, descriptor: int, pin_memory: bool = False) -> None:
        self._descriptor, self._pin_memory = descriptor, pin_memory
        self._host: mmap.mmap | None = None

    def write(self, array: NDArray[Any]) -> Description:
        if array.nbytes > os.fstat(self._descriptor).st_size:
            os.ftruncate(self._descriptor, array.nbytes)
        description = {"shape": array.shape, "dtype": array.dtype.name}
        self._host_view(description)[...] = array
        return description

    def read(self, description: Description) -> "NDArray[Any] | torch.Tensor":
        view = self._host_view(description)
        if not (self._pin_memory and view.dtype == np.uint8):
            return view.copy()
        import torch

        # The GPU fetches from pinned memory by itself, while the CPU goes on.
        return torch.empty(view.shape, dtype=torch.uint8, pin_memory=True).copy_(
            torch.from_numpy(view)
        )

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor, self._host = -1, None

    def _host_view(self, description: Description) -> NDArray[Any]:
        size = os.fstat(self._descriptor).st_size
        if self._host is None or len(self._host) < size:
            self._host = mmap.mmap(self._descriptor, size)
        return np.ndarray(description["shape"], description["dtype"], buffer=self._host)
