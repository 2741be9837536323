"""What DALI and decord share. Neither seeks or counts frames reliably in a user's file, so each
is given a keyframe run as a small video of its own.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from telecine_server.decode.decoder import Decoder, Frame, format_refusal
from telecine_server.decode.index import Run, Track
from telecine_server.decode.pyav.clips import Clip, cut_clip
from telecine_server.decode.pyav.source import Sources
from telecine_server.errors import InvalidRequest, first_line

_BT601_MATRICES = (2, 5, 6)  # Unset, BT.470 BG and SMPTE 170M.


class ClipDecoder(Decoder):
    name: ClassVar[str]

    def __init__(self, on_gpu: bool) -> None:
        super().__init__(on_gpu)
        self._sources = Sources()

    @abstractmethod
    def decode_clips(self, clips: Sequence[Clip]) -> Iterator[Frame]:
        """The wanted frames of each clip, in RGB and as stored."""

    def decode(self, path: str, track: Track, runs: Sequence[Run], planes: bool) -> Iterator[Frame]:
        with self._sources.use(path, track) as source:
            clips = [cut_clip(source, run) for run in runs]
        self.frames_decoded += sum(clip.wanted[-1] + 1 for clip in clips)
        try:
            for frame in self.decode_clips(clips):
                if tuple(frame.shape) != (track.stored_height, track.stored_width, 3):
                    raise InvalidRequest(f"{self.name} gave a frame of another size")
                turns = track.quarter_turns
                yield (
                    np.rot90(frame, turns) if isinstance(frame, np.ndarray) else frame.rot90(turns)
                )
        except RuntimeError as error:
            raise InvalidRequest(
                f"{self.name} cannot decode the video: {first_line(error)}"
            ) from error


def clip_refusal(
    track: Track, codecs: Sequence[str], on_gpu: bool, any_colours: bool
) -> str | None:
    if refusal := format_refusal(track, codecs, on_gpu):
        return refusal
    if not track.seekable:
        return "does not decode a file whose frames can be found only by counting"
    # Converting back would not do: saturated colours have been clipped by then.
    if not any_colours and (track.matrix not in _BT601_MATRICES or track.full_range):
        return "gives the right colours only for limited-range BT.601, which this video is not"
    return None
