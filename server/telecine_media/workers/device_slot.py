"""Passes one frame at a time from a GPU decoder to the server, through device memory and CUDA IPC.

The server owns the memory and the worker maps it, so a worker's death cannot fault the server's
context. It comes from the driver, so the settings of torch's allocator do not matter.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from telecine_media.backends import cuda
from telecine_media.errors import InvalidRequest, first_line

if TYPE_CHECKING:
    import torch

# "ycbcr" is 4:4:4, with each pixel's three samples together.
Layout = Literal["i420", "nv12", "ycbcr"]


def frame_bytes(layout: Layout, height: int, width: int) -> int:
    return 3 * height * width // (1 if layout == "ycbcr" else 2)


class Plane(NamedTuple):
    address: int
    pitch: int
    width: int  # In bytes.
    rows: int


class DeviceFrame(NamedTuple):
    """A library's frame on the GPU. It is valid until the decoder is asked for the next."""

    layout: Layout
    height: int
    width: int
    planes: Sequence[Plane]
    stream: int  # The copy goes on this stream, after the work that makes the frame.


class SlotWriter:
    """The worker's end."""

    def __init__(self, handle: str, nbytes: int) -> None:
        self._address, self._nbytes = cuda.import_memory(bytes.fromhex(handle)), nbytes

    def write(self, frame: DeviceFrame) -> dict[str, Any]:
        if sum(plane.width * plane.rows for plane in frame.planes) > self._nbytes:
            raise InvalidRequest("a frame is larger than the video's first")
        target = self._address
        for plane in frame.planes:
            cuda.copy_rows(target, *plane, frame.stream)
            target += plane.width * plane.rows
        cuda.synchronize(frame.stream)
        return {"layout": frame.layout, "height": frame.height, "width": frame.width}


class FrameMemory:
    """Makes the server's copies of GPU frames: on the device up to a limit, and then pinned."""

    def __init__(self, limit: int) -> None:
        import torch

        self.limit, self.used = limit, 0
        self._lock = threading.RLock()  # A garbage collection may release a frame while it is held.
        # On the default stream, each copy would wait for the vision tower.
        self._stream = torch.cuda.Stream(priority=-1)

    def copy(self, address: int, layout: Layout, height: int, width: int) -> "torch.Tensor":
        """The frame as planes, complete, and safe to use on the default stream."""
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
            # Or its memory could go to the next copy while a queued kernel still has to read it.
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
                interleaved, planes = (frame, 3) if layout == "ycbcr" else (frame[height:], 2)
                interleaved.view(planes, -1).copy_(interleaved.view(-1, planes).T.contiguous())
            self._stream.synchronize()
        return frame

    def _reserve(self, nbytes: int) -> bool:
        with self._lock:
            if fits := self.used + nbytes <= self.limit:
                self.used += nbytes
            return fits

    def _add(self, nbytes: int) -> None:
        with self._lock:
            self.used += nbytes


class SlotReader:
    """The server's end. Its methods block, and may run on any thread."""

    def __init__(self, nbytes: int, memory: FrameMemory) -> None:
        self._memory = memory
        self._lock = threading.Lock()  # A cancelled read may still be running at the close.
        cuda.use_context()
        self._address = cuda.allocate(nbytes)
        try:
            self.handle = cuda.export_memory(self._address).hex()
        except cuda.DeviceError:
            self.close()
            raise

    def read(self, description: dict[str, Any]) -> "torch.Tensor":
        with self._lock:
            if not self._address:
                raise cuda.DeviceError("the decoder has stopped")
            cuda.use_context()
            try:
                return self._memory.copy(self._address, **description)
            except RuntimeError as error:
                raise cuda.DeviceError(f"a frame cannot be copied: {first_line(error)}") from error

    def close(self) -> None:
        with self._lock:
            address, self._address = self._address, 0
            if address:
                cuda.use_context()
                cuda.free(address)
