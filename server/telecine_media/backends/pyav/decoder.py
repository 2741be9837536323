"""Decodes keyframe runs with FFmpeg. The `pyav` decoder does so on the CPU."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import numpy as np
from av.video.frame import VideoFrame
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from telecine_media.backends.base import Decoded, Decoder
from telecine_media.backends.decoder_cache import DecoderCache
from telecine_media.backends.gpu import DeviceFrame
from telecine_media.backends.pyav.source import CpuSources, Source
from telecine_media.errors import InvalidRequest
from telecine_media.index import Run, Track


class RunDecoder(Decoder):
    """The seeking and frame skipping that the `pyav` and `nvdec` decoders share."""

    gives_planes = True

    @abstractmethod
    def open(self, path: str, track: Track) -> AbstractContextManager[Source]: ...

    @abstractmethod
    def convert(
        self, frame: VideoFrame, source: Source, planes: bool
    ) -> NDArray[np.uint8] | DeviceFrame: ...

    def decode(self, path: str, track: Track, runs: Sequence[Run], planes: bool) -> Decoded:
        with self.open(path, track) as source:
            source.frames_decoded = 0
            for run in runs:
                frames = self._seek(source, run) if track.seekable else self._count(source, run)
                for index in run.indices:
                    frame = next(frames, None)
                    if frame is None:
                        raise InvalidRequest(f"the video is damaged: frame {index} does not decode")
                    yield self.convert(frame, source, planes)
            self.frames_decoded += source.frames_decoded

    def _count(self, source: Source, run: Run) -> Iterator[VideoFrame]:
        """Yields the run's frames by decoding from the start. It stops at a damaged one."""
        wanted, is_damaged = set(run.indices), False
        frames = (frame for packet in source.from_start() for frame in source.decode(packet))
        for index, frame in enumerate(frames):
            is_damaged = frame.is_corrupt or (is_damaged and not frame.key_frame)
            if index in wanted:
                if is_damaged:
                    return
                yield frame

    def _seek(self, source: Source, run: Run) -> Iterator[VideoFrame]:
        """Yields the run's frames from its keyframe, or from an earlier one if that fails."""
        remaining = run.pts[::-1]
        for attempt, keyframe in enumerate(run.keyframes):
            if not remaining:
                return
            for frame in self._feed(source, keyframe, set(remaining), skip=attempt == 0):
                # Frames after a concealed one inherit its errors, but are not marked as corrupt.
                if frame.is_corrupt and remaining and keyframe <= (frame.pts or 0) <= remaining[-1]:
                    break
                if remaining and frame.pts == remaining[-1] and not frame.is_corrupt:
                    remaining.pop()
                    yield frame

    def _feed(
        self, source: Source, keyframe: int, unfed: set[int], skip: bool
    ) -> Iterator[VideoFrame]:
        """Decodes from the keyframe until every wanted packet is in, then drains the decoder."""
        for packet in source.from_keyframe(keyframe):
            if not packet.size:
                continue
            if packet.is_corrupt:
                raise InvalidRequest("the video is damaged: part of a frame is missing")
            is_wanted = not skip or packet.pts in unfed
            source.codec.skip_frame = "NONREF" if source.can_skip and not is_wanted else "DEFAULT"
            yield from source.decode(packet, is_wanted)
            unfed.discard(packet.pts)
            if not unfed:
                break
        yield from source.decode(None)


class CpuDecoder(RunDecoder):
    """The reference decoder, which takes every supported format."""

    def __init__(self, gpu_cache: DecoderCache | None = None) -> None:
        super().__init__()
        self._sources, self._reformatter = CpuSources(), VideoReformatter()

    def open(self, path: str, track: Track) -> AbstractContextManager[Source]:
        return self._sources.use(path, track)

    def close_idle(self) -> None:
        self._sources.close_idle()
        self._reformatter = VideoReformatter()

    def convert(self, frame: VideoFrame, source: Source, planes: bool) -> NDArray[np.uint8]:
        track = source.track
        # The size matters only for a stream whose resolution changes part-way.
        size = track.stored_width, track.stored_height
        pixel_format = track.pixel_format if planes else "rgb24"
        converted = self._reformatter.reformat(frame, *size, pixel_format, threads=1)
        pixels = np.asarray(converted.to_ndarray(), np.uint8)
        return pixels if planes else np.rot90(pixels, track.quarter_turns)
