"""Decodes keyframe runs with FFmpeg, on the CPU or a hardware decoder."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

from av.codec.hwaccel import HWAccel
from av.packet import Packet
from av.video.frame import VideoFrame
from av.video.stream import VideoStream

from telecine_server.decode.decoder import Decoder, Frame
from telecine_server.decode.index import Run, Track
from telecine_server.decode.pyav.complaints import refusing_complaints
from telecine_server.decode.pyav.source import Source, Sources
from telecine_server.errors import InvalidRequest


class RunDecoder(Decoder):
    gives_planes = True

    def __init__(self, hwaccel: HWAccel | None = None) -> None:
        super().__init__(on_gpu=hwaccel is not None)
        self._sources = Sources(hwaccel)

    @abstractmethod
    def convert(self, frame: VideoFrame, track: Track, planes: bool) -> Frame: ...

    def decode(self, path: str, track: Track, runs: Sequence[Run], planes: bool) -> Iterator[Frame]:
        with self._sources.use(path, track) as source:
            for run in runs:
                frames = self._seek(source, run) if track.seekable else self._count(source, run)
                for index in run.indices:
                    frame = next(frames, None)
                    if frame is None:
                        raise InvalidRequest(f"the video is damaged: frame {index} does not decode")
                    yield self.convert(frame, track, planes)

    def _count(self, source: Source, run: Run) -> Iterator[VideoFrame]:
        wanted, is_spoilt = set(run.indices), False
        frames = (frame for packet in source.from_start() for frame in _decoded(source, packet))
        for index, frame in enumerate(frames):
            self.frames_decoded += 1
            is_spoilt = frame.is_corrupt or (is_spoilt and not frame.key_frame)
            if index in wanted:
                if is_spoilt:
                    return
                yield frame

    def _seek(self, source: Source, run: Run) -> Iterator[VideoFrame]:
        remaining = run.pts[::-1]
        for attempt, keyframe in enumerate(run.keyframes):
            if not remaining:
                return
            skip = source.can_skip and attempt == 0
            for frame in self._feed(source, keyframe, set(remaining), skip):
                # What follows a patched-up frame copies the patches, and is not marked itself.
                if frame.is_corrupt and remaining and keyframe <= (frame.pts or 0) <= remaining[-1]:
                    break
                if remaining and frame.pts == remaining[-1] and not frame.is_corrupt:
                    remaining.pop()
                    yield frame

    def _feed(
        self, source: Source, keyframe: int, unfed: set[int], skip: bool
    ) -> Iterator[VideoFrame]:
        """Decode from the keyframe until every wanted packet is in, then drain the decoder."""
        packets = source.from_keyframe(keyframe)
        codec = source.stream.codec_context
        for packet in packets:
            if not packet.size:
                continue
            if packet.is_corrupt:
                raise InvalidRequest("the video is damaged: part of a frame is missing")
            codec.skip_frame = "NONREF" if skip and packet.pts not in unfed else "DEFAULT"
            frames = _decoded(source, packet)
            self.frames_decoded += len(frames)
            yield from frames
            unfed.discard(packet.pts)
            if not unfed:
                break
        frames = codec.decode(None)
        self.frames_decoded += len(frames)
        yield from frames


def _decoded(source: Source, packet: "Packet[VideoStream]") -> list[VideoFrame]:
    with refusing_complaints(source.stream.codec_context.name):
        return source.stream.decode(packet)
