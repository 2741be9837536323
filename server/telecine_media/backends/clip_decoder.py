"""What the DALI and decord decoders share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from telecine_media.backends.base import Decoded, Decoder, why_format_unsupported
from telecine_media.backends.decoder_cache import DecoderCache
from telecine_media.backends.gpu import DeviceFrame, GpuInfo
from telecine_media.backends.pyav.clips import Clip, cut_clip
from telecine_media.backends.pyav.source import CpuSources
from telecine_media.errors import InvalidRequest, first_line
from telecine_media.index import Run, Track


class ClipDecoder(Decoder):
    """A decoder whose library gets each keyframe run as a small video of its own.

    Neither DALI nor decord seeks or counts frames reliably in a user's file.
    """

    name: ClassVar[str]
    cpu_codecs: ClassVar[Sequence[str]]
    uncrops_on_gpu: ClassVar[bool] = False

    def __init__(self, gpu_cache: DecoderCache | None = None) -> None:
        super().__init__(gpu_cache)
        self._sources = CpuSources()

    @classmethod
    def why_unsupported(cls, track: Track, gpu: GpuInfo | None) -> str | None:
        if gpu:
            reason = super().why_unsupported(track, gpu)
        else:
            reason = why_format_unsupported(track, cls.cpu_codecs)
        if reason:
            return reason
        if not track.seekable:
            return "does not decode a file whose frames can be found only by counting"
        return None

    def close_idle(self) -> None:
        self._sources.close_idle()

    @abstractmethod
    def decode_on_cpu(self, clips: Sequence[Clip]) -> Iterator[NDArray[np.uint8]]:
        """Yields the wanted frames of each clip, in RGB and not yet rotated."""

    @abstractmethod
    def decode_on_gpu(self, clip: Clip, track: Track) -> Iterator[DeviceFrame]:
        """Yields the clip's wanted frames, with their colours unconverted."""

    def decode(self, path: str, track: Track, runs: Sequence[Run], planes: bool) -> Decoded:
        uncrop = self.uncrops_on_gpu and self.gpu_cache is not None
        with self._sources.use(path, track) as source:
            clips = [cut_clip(source, run, uncrop) for run in runs]
        self.frames_decoded += sum(clip.wanted[-1] + 1 for clip in clips)
        try:
            if self.gpu_cache:
                for clip in clips:
                    yield from self.decode_on_gpu(clip, track)
            else:
                for frame in self.decode_on_cpu(clips):
                    self.check_shape(frame.shape, (track.stored_height, track.stored_width))
                    yield np.rot90(frame, track.quarter_turns)
        except RuntimeError as error:
            raise InvalidRequest(
                f"{self.name} cannot decode the video: {first_line(error)}"
            ) from error

    @staticmethod
    def check_shape(shape: Sequence[int], size: tuple[int, int]) -> None:
        if tuple(shape) != (*size, 3):
            raise RuntimeError("it gave a frame of another size")
