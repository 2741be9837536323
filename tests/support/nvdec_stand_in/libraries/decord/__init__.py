"""A stand-in for decord as deploy/build-decord.sh builds it, with the habits in decord's source."""

import os
import weakref
from types import SimpleNamespace

import av
import numpy as np

_ffi = SimpleNamespace(base=SimpleNamespace(_LIB=SimpleNamespace(telecine_gives_planes=None)))
_POLLS_AT_END = int(os.environ.get("DECORD_EOF_RETRY_MAX", "10240"))
_POLLS_OF_A_BUSY_GPU = 10**6


class DECORDError(Exception):
    pass


class DECORDLimitReachedError(Exception):
    pass


def gpu(number):
    return "gpu"


class _Array:
    def __init__(self, frame, reader):
        self._reader, self.shape = weakref.ref(reader), (frame.height, frame.width, 3)
        self._buffer = np.resize(frame.to_ndarray(), self.shape)
        self.handle = SimpleNamespace(contents=SimpleNamespace(data=self._buffer.ctypes.data))

    def __del__(self):
        if not self._reader():
            os.abort()  # The real one would return its memory to a pool that is gone.


class VideoReader:
    def __init__(self, file, device, num_threads, fault_tol):
        with av.open(file) as container:
            self._frames = list(container.decode(video=0))

    def skip_frames(self, count):
        del self._frames[:count]

    def next(self):
        if len(self._frames) == 1 and _POLLS_AT_END < _POLLS_OF_A_BUSY_GPU:
            raise DECORDError("Unable to handle EOF")
        return _Array(self._frames.pop(0), self)
