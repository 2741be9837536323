"""Slots pass one array at a time from a worker to the server, through memory that both can see.

The worker writes the array and sends a description. The server copies it out and acknowledges.

A GPU decoder's slot is device memory, shared by CUDA IPC. The server owns that memory and the
worker maps it, so a worker's death cannot fault the server's context. It comes straight from the
driver, so the settings of torch's allocator do not matter.
"""

import mmap
import os
import threading
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from telecine_media.backends import cuda
from telecine_media.backends.gpu import DeviceFrame, Layout, frame_bytes
from telecine_media.errors import InvalidRequest, first_line

if TYPE_CHECKING:
    import torch

Description = dict[str, Any]


class HostSlot:
    """Either end of a slot in host memory, which grows to fit the largest array."""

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
        pinned = torch.empty(view.shape, dtype=torch.uint8, pin_memory=True)
        return pinned.copy_(torch.from_numpy(view))

    def free_pages(self) -> None:
        """Gives the slot's memory back. Its size stays, so the other end's map is still valid."""
        if self._host and hasattr(mmap, "MADV_REMOVE"):
            self._host.madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor, self._host = -1, None

    def _host_view(self, description: Description) -> NDArray[Any]:
        # A cancelled job's read may still be running on another thread, so the map is read once.
        size, host = os.fstat(self._descriptor).st_size, self._host
        if host is None or len(host) < size:
            host = self._host = mmap.mmap(self._descriptor, size)
        return np.ndarray(description["shape"], description["dtype"], buffer=host)


class DeviceSlotWriter:
    """The worker's end of a slot in device memory."""

    def __init__(self, handle: str, nbytes: int) -> None:
        self._address, self._nbytes = cuda.import_memory(bytes.fromhex(handle)), nbytes

    def write(self, frame: DeviceFrame) -> Description:
        if sum(plane.width * plane.rows for plane in frame.planes) > self._nbytes:
            raise InvalidRequest("a frame is larger than the video's first")
        target = self._address
        for plane in frame.planes:
            cuda.copy_rows(target, *plane, frame.stream)
            target += plane.width * plane.rows
        cuda.synchronize(frame.stream)
        return {"layout": frame.layout, "height": frame.height, "width": frame.width}


class FrameAllocator:
    """Makes the server's copies of GPU frames: on the device up to a limit, and then pinned."""

    def __init__(self, limit: int) -> None:
        import torch

        self.limit, self.used = limit, 0
        self._lock = threading.RLock()  # A garbage collection may release a frame while it is held.
        # On the default stream, each copy would wait for the vision tower.
        self._stream = torch.cuda.Stream(priority=-1)

    def copy(self, address: int, layout: Layout, height: int, width: int) -> "torch.Tensor":
        """Returns a finished copy of the frame as planes, safe to use on the default stream."""
        import torch

        nbytes = frame_bytes(layout, height, width)
        # While it is being rearranged, a frame is held twice.
        if not self._reserve(2 * nbytes):
            return self._copy(address, layout, height, width, on_device=False)
        try:
            frame = self._copy(address, layout, height, width, on_device=True)
        except torch.OutOfMemoryError:
            return self._copy(address, layout, height, width, on_device=False)
        else:
            # This keeps its memory from the next copy while a queued kernel still has to read it.
            frame.record_stream(torch.cuda.default_stream())
            self._add(nbytes)
            weakref.finalize(frame, self._add, -nbytes)
            return frame
        finally:
            self._add(-2 * nbytes)

    def _copy(
        self, address: int, layout: Layout, height: int, width: int, on_device: bool
    ) -> "torch.Tensor":
        import torch

        shape = frame_bytes(layout, height, width) // width, width
        where: dict[str, Any] = {"device": "cuda"} if on_device else {"pin_memory": True}
        with torch.cuda.stream(self._stream):
            frame = torch.empty(shape, dtype=torch.uint8, **where)
            cuda.copy(frame.data_ptr(), address, frame.nbytes, self._stream.cuda_stream)
            if not on_device:
                self._stream.synchronize()
            if layout != "i420":
                # Separate the interleaved samples in place: all three, or NV12's two of chroma.
                interleaved, planes = (frame, 3) if layout == "ycbcr" else (frame[height:], 2)
                interleaved.view(planes, -1).copy_(interleaved.view(-1, planes).T.contiguous())
            self._stream.synchronize()
        return frame

    def _reserve(self, nbytes: int) -> bool:
        with self._lock:
            fits = self.used + nbytes <= self.limit
            if fits:
                self.used += nbytes
            return fits

    def _add(self, nbytes: int) -> None:
        with self._lock:
            self.used += nbytes


class DeviceSlotReader:
    """The server's end of a slot in device memory. Its methods block, and suit any thread."""

    def __init__(self, nbytes: int, allocator: FrameAllocator) -> None:
        self._allocator = allocator
        self._lock = threading.Lock()  # A cancelled read may still be running at the close.
        cuda.use_context()
        self._address = cuda.allocate(nbytes)
        try:
            self.handle = cuda.export_memory(self._address).hex()
        except cuda.DeviceError:
            self.close()
            raise

    def read(self, description: Description) -> "torch.Tensor":
        with self._lock:
            if not self._address:
                raise cuda.DeviceError("the decoder has stopped")
            cuda.use_context()
            try:
                return self._allocator.copy(self._address, **description)
            except RuntimeError as error:
                raise cuda.DeviceError(f"a frame cannot be copied: {first_line(error)}") from error

    def close(self) -> None:
        with self._lock:
            address, self._address = self._address, 0
            if address:
                cuda.use_context()
                cuda.free(address)
