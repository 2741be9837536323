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
    """Either end. Host arrays go through the file, and GPU tensors through CUDA IPC."""

    def __init__(self, descriptor: int, pin_memory: bool = False) -> None:
        self._descriptor, self._pin_memory = descriptor, pin_memory
        self._host: mmap.mmap | None = None
        self._device: torch.Tensor | None = None

    def write(self, array: "NDArray[Any] | torch.Tensor") -> Description:
        if not isinstance(array, np.ndarray):
            return self._write_device(array)
        if array.nbytes > os.fstat(self._descriptor).st_size:
            os.ftruncate(self._descriptor, array.nbytes)
        description = {"shape": array.shape, "dtype": array.dtype.name}
        self._host_view(description)[...] = array
        return description

    def read(self, description: Description) -> "NDArray[Any] | torch.Tensor":
        if "cuda" in description:
            return self._read_device(description)
        view = self._host_view(description)
        if not (self._pin_memory and view.dtype == np.uint8):
            return view.copy()
        import torch

        # The GPU fetches from pinned memory by itself, while the CPU goes on.
        return torch.empty(view.shape, dtype=torch.uint8, pin_memory=True).copy_(
            torch.from_numpy(view)
        )

    def close(self) -> None:
        os.close(self._descriptor)
        self._host = self._device = None

    def _host_view(self, description: Description) -> NDArray[Any]:
        size = os.fstat(self._descriptor).st_size
        if self._host is None or len(self._host) < size:
            self._host = mmap.mmap(self._descriptor, size)
        return np.ndarray(description["shape"], description["dtype"], buffer=self._host)

    def _write_device(self, frame: "torch.Tensor") -> Description:
        import torch

        handle = None
        if self._device is None or len(self._device) < frame.numel():
            self._device = frame.new_empty(frame.numel())
            # What torch.multiprocessing sends for a CUDA tensor, without the pickle.
            fields = self._device.untyped_storage()._share_cuda_()
            handle = [field.hex() if isinstance(field, bytes) else field for field in fields]
        self._device[: frame.numel()].view(frame.shape).copy_(frame)
        torch.cuda.synchronize()
        return {"shape": frame.shape, "cuda": handle}

    def _read_device(self, description: Description) -> "torch.Tensor":
        import torch

        if handle := description["cuda"]:
            torch.cuda.init()
            fields = [bytes.fromhex(field) if isinstance(field, str) else field for field in handle]
            storage = torch.UntypedStorage._new_shared_cuda(*fields)
            self._device = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        assert self._device is not None
        shape = torch.Size(description["shape"])
        frame = self._device[: shape.numel()].view(shape).clone()
        torch.cuda.current_stream().synchronize()
        return frame
