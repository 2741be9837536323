"""The `pyav` decoder: FFmpeg on the CPU."""

import numpy as np
from av.video.frame import VideoFrame
from av.video.reformatter import VideoReformatter

from telecine_server.decode.decoder import Frame
from telecine_server.decode.index import Track
from telecine_server.decode.pyav.runs import RunDecoder


class CpuDecoder(RunDecoder):
    def __init__(self) -> None:
        super().__init__()
        self._reformatter = VideoReformatter()

    def convert(self, frame: VideoFrame, track: Track, planes: bool) -> Frame:
        # The size matters only for a stream whose resolution changes part-way.
        size = track.stored_width, track.stored_height
        pixel_format = track.pixel_format if planes else "rgb24"
        converted = self._reformatter.reformat(frame, *size, pixel_format, threads=1)
        pixels = np.asarray(converted.to_ndarray(), np.uint8)
        return pixels if planes else np.rot90(pixels, track.quarter_turns)
