"""A stand-in for DALI's GPU video reader, with the habits that DALI 2.4's source shows."""

import ctypes
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np

_used_paths, _idle_decoders, _lock = set(), Counter(), threading.Lock()


def _reader(device, image_type, file_list, **options):
    assert (device, image_type) == ("gpu", "YCbCr")
    return file_list, None


fn = SimpleNamespace(experimental=SimpleNamespace(readers=SimpleNamespace(video=_reader)))
types = SimpleNamespace(YCbCr="YCbCr", RGB="RGB")
backend = SimpleNamespace(ReleaseUnusedMemory=lambda: None)


class Pipeline:
    def __init__(self, *arguments, **options):
        self._shown = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def set_outputs(self, file_list):
        entries = [line.split() for line in Path(file_list).read_text().splitlines()]
        self._path = entries[0][0]
        self._wanted = [int(start) for _, _, start, _ in entries]

    def build(self):
        assert self._path not in _used_paths, "DALI would use the index of the earlier file"
        _used_paths.add(self._path)
        with av.open(self._path) as container:
            self._frames = list(container.decode(video=0))
        self._shown = self._frames[0].width, self._frames[0].height
        coded = tuple(-(-side // 16) * 16 for side in self._shown)
        with _lock:  # A decoder is looked for by its coded size, and never destroyed.
            if _idle_decoders[coded]:
                _idle_decoders[coded] -= 1
            else:
                settings, made = (ctypes.c_ulong * 4)(*coded, 20), ctypes.c_void_p()
                ctypes.CDLL("libnvcuvid.so.1").cuvidCreateDecoder(ctypes.byref(made), settings)

    def epoch_size(self):
        return {"reader": sum(frame < len(self._frames) for frame in self._wanted)}

    def run(self):
        frame = self._frames[self._wanted.pop(0)]
        planes = frame.to_ndarray()
        chroma = planes[frame.height :].reshape(2, frame.height // 2, -1).repeat(2, 1).repeat(2, 2)
        pixels = np.dstack([planes[: frame.height], *chroma])[None].copy()
        return ([SimpleNamespace(shape=lambda: pixels.shape, data_ptr=lambda: pixels.ctypes.data)],)

    def __del__(self):
        with _lock:  # It is filed by its shown size.
            _idle_decoders[self._shown] += 1
