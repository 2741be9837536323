"""The `decord` decoder: planes on the GPU with deploy/build-decord.sh, or else RGB on the CPU."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from telecine_media.backends.clip_decoder import ClipDecoder
from telecine_media.backends.decoder_cache import DecoderCache
from telecine_media.backends.gpu import DeviceFrame, Plane
from telecine_media.backends.pyav.clips import Clip
from telecine_media.index import Track

_MAX_CPU_WORKERS = 7
# The share of frames that decord may replace with the one before. 0 means no limit.
_NO_REPEATS = 1e-9
# At a clip's end decord polls its decoder this many times for a frame. The default lasts about a
# millisecond, which a busy GPU often exceeds.
_POLLS_AT_END = 10**8


def _library() -> Any:
    os.environ["DECORD_EOF_RETRY_MAX"] = str(_POLLS_AT_END)  # It is read as the library loads.
    import decord

    return decord


class DecordDecoder(ClipDecoder):
    """Decodes with decord, opening a reader for each clip."""

    name = "decord"
    cpu_codecs = "h264", "hevc", "vp9", "mpeg4"
    gpu_codecs = "h264", "hevc"
    gpu_surfaces = 22 + 2 * 32  # Its decoder's, and a buffer of RGB size for each queued packet.

    def __init__(self, gpu_cache: DecoderCache | None = None) -> None:
        super().__init__(gpu_cache)
        self._decord = _library()

    @staticmethod
    def worker_count(cores: int) -> int:
        return min(cores, _MAX_CPU_WORKERS)

    @staticmethod
    def missing_from_host() -> str | None:
        installed = find_spec("decord")
        return None if installed else "decord is not installed: install telecine's decord extra"

    @staticmethod
    def is_built_for_gpu() -> bool:
        """Only telecine's build counts. Other CUDA builds convert every video as BT.601."""
        return hasattr(_library()._ffi.base._LIB, "telecine_gives_planes")

    def decode_on_cpu(self, clips: Sequence[Clip]) -> Iterator[NDArray[np.uint8]]:
        for clip in clips:
            yield from self._read(clip, self._decord.cpu(0), lambda frame: frame.asnumpy())

    def decode_on_gpu(self, clip: Clip, track: Track) -> Iterator[DeviceFrame]:
        height, width = clip.size

        def describe(frame: Any) -> DeviceFrame:
            # The planes fill the first half of a buffer that has the shape of an RGB frame.
            self.check_shape(frame.shape, clip.size)
            planes = Plane(frame.handle.contents.data, width, width, 3 * height // 2)
            return DeviceFrame("i420", height, width, [planes], self.stream)

        return self._read(clip, self._decord.gpu(0), describe)

    def _read[T](self, clip: Clip, device: Any, convert: Callable[[Any], T]) -> Iterator[T]:
        decord, frame, position = self._decord, None, 0
        try:
            data = io.BytesIO(clip.data)
            reader = decord.VideoReader(data, device, num_threads=1, fault_tol=_NO_REPEATS)
            for wanted in clip.wanted:
                if wanted > position:
                    reader.skip_frames(wanted - position)
                frame, position = reader.next(), wanted + 1
                yield convert(frame)
        except (decord.DECORDError, decord.DECORDLimitReachedError, StopIteration) as error:
            raise RuntimeError(str(error)) from error
        finally:
            del frame  # A GPU frame returns to its reader's pool, so it must not outlive it.
