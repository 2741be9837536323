"""The `pyav` decoder: FFmpeg on the CPU."""

import os

import numpy as np
from av.video.frame import VideoFrame
from av.video.reformatter import VideoReformatter

from telecine_server.decode.decoder import Frame
from telecine_server.decode.index import Track
from telecine_server.decode.pyav.runs import RunDecoder

_MOST_WORKERS = 32


class CpuDecoder(RunDecoder):
    colour_route = "swscale"

    def __init__(self) -> None:
        super().__init__()
        self._reformatter = VideoReformatter()

    @staticmethod
    def worker_count() -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, _MOST_WORKERS)

    def convert(self, frame: VideoFrame, track: Track) -> Frame:
        # The size matters only for a stream whose resolution changes part-way.
        rgb = self._reformatter.reformat(
            frame, track.stored_width, track.stored_height, "rgb24", threads=1
        )
        return np.rot90(np.asarray(rgb.to_ndarray(), np.uint8), track.quarter_turns)
