"""The `pyav` decoder: FFmpeg on the CPU."""

from contextlib import AbstractContextManager

import numpy as np
from av.video.frame import VideoFrame
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from telecine_media.backends.decoder_cache import DecoderCache
from telecine_media.backends.pyav.runs import RunDecoder
from telecine_media.backends.pyav.source import CpuSources, Source
from telecine_media.index import Track


class CpuDecoder(RunDecoder):
    def __init__(self, gpu_cache: DecoderCache | None = None) -> None:
        super().__init__()
        self._sources, self._reformatter = CpuSources(), VideoReformatter()

    def open(self, path: str, track: Track) -> AbstractContextManager[Source]:
        return self._sources.use(path, track)

    def convert(self, frame: VideoFrame, source: Source, planes: bool) -> NDArray[np.uint8]:
        track = source.track
        # The size matters only for a stream whose resolution changes part-way.
        size = track.stored_width, track.stored_height
        pixel_format = track.pixel_format if planes else "rgb24"
        converted = self._reformatter.reformat(frame, *size, pixel_format, threads=1)
        pixels = np.asarray(converted.to_ndarray(), np.uint8)
        return pixels if planes else np.rot90(pixels, track.quarter_turns)
