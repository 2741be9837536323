"""Open videos, each with its decoder, that can be read from any keyframe."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from av.container import InputContainer
from av.packet import Packet
from av.video.codeccontext import VideoCodecContext
from av.video.frame import VideoFrame
from av.video.stream import VideoStream

from telecine_media.backends.decoder_cache import DecoderCache
from telecine_media.backends.pyav.container import (
    demux,
    open_container,
    select_stream,
    translate_ffmpeg_errors,
)
from telecine_media.backends.pyav.ffmpeg_log import check_ffmpeg_log
from telecine_media.errors import InvalidRequest
from telecine_media.index import Track
from telecine_media.limits import IDLE_DECODER_S
from telecine_media.signature import Signature

_OPEN_FILES = 4
_PIXELS_PER_FILE = 4096 * 2160  # A larger video counts as several files.
_SEEK_MARGINS_SECONDS = (0, 1, 10)


class Source:
    """An open video file with its FFmpeg decoder."""

    def __init__(self, path: str, track: Track) -> None:
        self._path, self.track = path, track
        self._open()
        self.can_skip = _unreferenced_frames_are_marked(self.stream)
        self.frames_decoded = 0
        self._needs_first_packet = track.codec == "h264"

    @property
    def codec(self) -> VideoCodecContext:
        return self.stream.cctx

    @property
    def cost(self) -> int:
        return _cost_on_cpu(self.track)

    def close(self) -> None:
        self.container.close()

    def flush(self) -> None:
        """Called after a seek, which has already flushed the container's own codec context."""

    def decode(self, packet: "Packet[Any] | None", is_wanted: bool = True) -> list[VideoFrame]:
        """Decodes a packet, or drains the decoder for None. An unwanted frame may be left out."""
        frames = self._frames(packet)
        self.frames_decoded += len(frames)
        return frames

    def _frames(self, packet: "Packet[Any] | None") -> list[VideoFrame]:
        with check_ffmpeg_log(self.codec.name):
            return self.codec.decode(packet)

    def _open(self) -> None:
        self.container: InputContainer = open_container(self._path)
        self.stream = select_stream(self.container, self.track.stream)
        # Runs are spread over the cores. A file that cannot be split into runs gets threads,
        # except in HEVC, whose threads report no damage.
        is_threaded = not self.track.seekable and self.track.codec != "hevc"
        self.stream.cctx.thread_count = 0 if is_threaded else 1
        self._used = False

    def from_start(self) -> "Iterator[Packet[VideoStream]]":
        if self._used:
            self.container.close()
            self._open()
            self.flush()
        self._used = True
        return demux(self.container, self.stream)

    def from_keyframe(self, pts: int) -> "Iterator[Packet[VideoStream]]":
        if self._needs_first_packet:
            # The first packet names the encoder, whose known faults FFmpeg then works around.
            self.codec.skip_frame = "ALL"
            self.codec.decode(next(self.from_start()))
            self._needs_first_packet = False
        self._used = True
        # Some containers seek by decoding time or only roughly, so aim earlier until it is found.
        numerator, denominator = self.track.time_base
        for margin in (*_SEEK_MARGINS_SECONDS, None):
            if margin is None:
                packets = self.from_start()
            else:
                try:
                    self.container.seek(pts - margin * denominator // numerator, stream=self.stream)
                except PermissionError:  # FFmpeg's "-1" for a time before the first keyframe.
                    continue
                self.flush()
                packets = demux(self.container, self.stream)
            for packet in packets:
                if packet.pts == pts:
                    return chain([packet], packets)
                if packet.is_keyframe and packet.pts is not None and packet.pts > pts:
                    break
        return iter([])


def _cost_on_cpu(track: Track) -> int:
    return math.ceil(track.width * track.height / _PIXELS_PER_FILE)


def _unreferenced_frames_are_marked(stream: VideoStream) -> bool:
    codec = stream.cctx
    if codec.name == "hevc":
        # HEVC marks frames that their own temporal layer does not use; a higher layer still may.
        record = codec.extradata or b""
        return len(record) > 21 and record[0] == 1 and (record[21] >> 3) & 7 == 1
    return codec.name in ("h264", "mpeg2video", "mpeg4")


@contextmanager
def use_source(
    cache: DecoderCache, path: str, make: Callable[[], Source], new_cost: int
) -> Iterator[Source]:
    """Lends a cached source for this version of the file, or a new one.

    A decoder is never reused for another file: one that has seen a slightly different size, or
    has failed, can corrupt the next video.
    """
    try:
        key = path, Signature.of(Path(path))
    except OSError as error:
        raise InvalidRequest(f"the file cannot be opened: {error.strerror}") from error
    with translate_ffmpeg_errors(), cache.use(key, make, new_cost) as source:
        yield source


class CpuSources:
    """Keeps a CPU worker's last few files open."""

    def __init__(self) -> None:
        self._cache = DecoderCache(_OPEN_FILES)

    @property
    def is_empty(self) -> bool:
        return self._cache.is_empty

    def use(self, path: str, track: Track) -> AbstractContextManager[Source]:
        return use_source(self._cache, path, lambda: Source(path, track), _cost_on_cpu(track))

    def close_idle(self) -> None:
        self._cache.close_idle(IDLE_DECODER_S)
