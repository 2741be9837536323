"""Open videos, each with its decoder, that can be read from any keyframe."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.packet import Packet
from av.video.stream import VideoStream

from telecine_server.decode.index import Track
from telecine_server.decode.pyav.container import demux, open_container, read_only, reporting_damage
from telecine_server.errors import InvalidRequest
from telecine_server.media.file import Signature

_OPEN_FILES = 4
_SEEK_MARGINS_SECONDS = (0, 1, 10)


class Source:
    def __init__(self, path: str, track: Track, hwaccel: HWAccel | None) -> None:
        self._path, self._track, self._hwaccel = path, track, hwaccel
        self._open()
        self.can_skip = _unreferenced_frames_are_marked(self.stream)

    def _open(self) -> None:
        self.container: InputContainer = open_container(self._path, self._hwaccel)
        self.stream = read_only(self.container, self._track.stream)
        # Runs are spread over the cores. A file that cannot be split into runs gets threads,
        # except in HEVC, whose threads report no damage.
        self.stream.thread_count = 1 if self._track.seekable or self._track.codec == "hevc" else 0
        self._used = False

    def from_start(self) -> "Iterator[Packet[VideoStream]]":
        if self._used:
            self.container.close()
            self._open()
        self._used = True
        return demux(self.container, self.stream)

    def from_keyframe(self, pts: int) -> "Iterator[Packet[VideoStream]]":
        if not self._used and self._track.codec == "h264":
            # The first packet names the encoder, whose known faults FFmpeg then works around.
            self.stream.codec_context.skip_frame = "ALL"
            self.stream.decode(next(self.from_start()))
        self._used = True
        # Some containers seek by decoding time or only roughly, so aim earlier until it is found.
        numerator, denominator = self._track.time_base
        for margin in (*_SEEK_MARGINS_SECONDS, None):
            if margin is None:
                packets = self.from_start()
            else:
                try:
                    self.container.seek(pts - margin * denominator // numerator, stream=self.stream)
                except PermissionError:  # FFmpeg's "-1" for a time before the first keyframe.
                    continue
                packets = demux(self.container, self.stream)
            for packet in packets:
                if packet.pts == pts:
                    return chain([packet], packets)
                if packet.is_keyframe and packet.pts is not None and packet.pts > pts:
                    break
        return iter([])


def _unreferenced_frames_are_marked(stream: VideoStream) -> bool:
    codec = stream.codec_context
    if codec.name == "hevc":
        # HEVC marks frames that their own temporal layer does not use; a higher layer still may.
        record = codec.extradata or b""
        return len(record) > 21 and record[0] == 1 and (record[21] >> 3) & 7 == 1
    return codec.name in ("h264", "mpeg2video", "mpeg4")


class Sources:
    """Keeps the last few files open. A decoder is never reused for another file: one that has seen
    a slightly different size, or has failed, can spoil the next video.
    """

    def __init__(self, hwaccel: HWAccel | None = None) -> None:
        self._hwaccel = hwaccel
        self._open: dict[tuple[str, Signature], Source] = {}

    @contextmanager
    def use(self, path: str, track: Track) -> Iterator[Source]:
        try:
            key = path, Signature.of(Path(path))
        except OSError as error:
            raise InvalidRequest(f"the file cannot be opened: {error.strerror}") from error
        with reporting_damage():
            # Out of the table while in use, so that a failure also drops the decoder's state.
            source = self._open.pop(key, None) or Source(path, track, self._hwaccel)
            yield source
        self._open[key] = source
        if len(self._open) > _OPEN_FILES:
            self._open.pop(next(iter(self._open))).container.close()
