"""Decodes a keyframe run with FFmpeg, on the CPU or a hardware decoder."""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.packet import Packet
from av.video.frame import VideoFrame
from av.video.stream import VideoStream

from telecine_server.decode.decoder import Decoder, Frame
from telecine_server.decode.index import Run, Track
from telecine_server.decode.pyav.container import open_container, read_only, reporting_damage
from telecine_server.errors import InvalidRequest
from telecine_server.media.file import Signature

_OPEN_FILES = 4
_SEEK_MARGINS_SECONDS = (0, 1, 10)


class _Source:
    """An open file with its decoder."""

    def __init__(self, path: str, track: Track, hwaccel: HWAccel | None) -> None:
        self._path, self._track, self._hwaccel = path, track, hwaccel
        self._open()
        self.can_skip = _unreferenced_frames_are_marked(self.stream)

    def _open(self) -> None:
        self.container: InputContainer = open_container(self._path, self._hwaccel)
        self.stream = read_only(self.container, self._track.stream)
        # Runs are spread over the cores. A file that cannot be split into runs gets threads.
        self.stream.thread_count = 1 if self._track.seekable else 0
        self._used = False

    def from_start(self) -> "Iterator[Packet[VideoStream]]":
        if self._used:
            self.container.close()
            self._open()
        self._used = True
        return self.container.demux(self.stream)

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
                packets = self.container.demux(self.stream)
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


class RunDecoder(Decoder):
    def __init__(self, hwaccel: HWAccel | None = None) -> None:
        super().__init__()
        self._hwaccel = hwaccel
        self._sources: dict[tuple[str, Signature], _Source] = {}

    @abstractmethod
    def convert(self, frame: VideoFrame, track: Track) -> Frame: ...

    def decode(self, path: str, track: Track, run: Run) -> Iterator[Frame]:
        try:
            key = path, Signature.of(Path(path))
        except OSError as error:
            raise InvalidRequest(f"the file cannot be opened: {error.strerror}") from error
        with reporting_damage():
            # Out of the table while in use, so that a failure also drops the decoder's state.
            source = self._sources.pop(key, None) or _Source(path, track, self._hwaccel)
            frames = self._seek(source, run) if track.seekable else self._count(source, run)
            for index in run.indices:
                frame = next(frames, None)
                if frame is None or frame.is_corrupt:
                    raise InvalidRequest(f"the video is damaged: frame {index} cannot be decoded")
                yield self.convert(frame, track)
        self._sources[key] = source
        if len(self._sources) > _OPEN_FILES:
            self._sources.pop(next(iter(self._sources))).container.close()

    def _count(self, source: _Source, run: Run) -> Iterator[VideoFrame]:
        wanted = set(run.indices)
        frames = (frame for packet in source.from_start() for frame in packet.decode())
        for index, frame in enumerate(frames):
            self.frames_decoded += 1
            if index in wanted:
                yield frame

    def _seek(self, source: _Source, run: Run) -> Iterator[VideoFrame]:
        remaining = run.pts[::-1]
        for attempt, keyframe in enumerate(run.keyframes):
            skip = source.can_skip and attempt == 0
            for frame in self._feed(source, keyframe, set(remaining), skip):
                if remaining and frame.pts == remaining[-1] and not frame.is_corrupt:
                    remaining.pop()
                    yield frame

    def _feed(
        self, source: _Source, keyframe: int, unfed: set[int], skip: bool
    ) -> Iterator[VideoFrame]:
        """Decode from the keyframe until every wanted packet is in, then drain the decoder."""
        packets = source.from_keyframe(keyframe)
        codec = source.stream.codec_context
        for packet in packets:
            if not packet.size:
                continue
            codec.skip_frame = "NONREF" if skip and packet.pts not in unfed else "DEFAULT"
            frames = codec.decode(packet)
            self.frames_decoded += len(frames)
            yield from frames
            unfed.discard(packet.pts)
            if not unfed:
                break
        frames = codec.decode(None)
        self.frames_decoded += len(frames)
        yield from frames
