"""Decodes a video's sound to a file, so that its length costs no memory."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import av
from av.audio.frame import AudioFrame
from av.audio.resampler import AudioResampler
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.stream import Discard

from telecine_media.audio import MAX_AUDIO_HOURS, SAMPLE, SAMPLE_RATE
from telecine_media.backends.pyav.container import check_codec, open_container, reporting_damage
from telecine_media.backends.pyav.probe import first_frame_seconds
from telecine_media.errors import InvalidRequest, OverLimit
from telecine_media.workers.heartbeat import beating

# Containers round timestamps. A smaller step forward than this is not a pause in the sound.
_GAP_SAMPLES = SAMPLE_RATE // 10


def write_audio(path: str, target: str) -> None:
    """Sample 0 is at the first frame, and pauses are silence. With no sound, nothing is written."""
    with reporting_damage():
        origin = first_frame_seconds(path)
        with open_container(path) as container:
            stream = container.streams.best("audio")
            if not isinstance(stream, AudioStream):
                return
            check_codec(stream)
            try:
                with Path(target).open("r+b") as file:
                    _write_in_time(_resampled(_frames(container, stream)), origin, file)
            except OSError as error:
                if isinstance(error, av.FFmpegError):
                    raise
                raise OverLimit(f"the server cannot store the sound: {error.strerror}") from error


def _frames(container: InputContainer, stream: AudioStream) -> Iterator[AudioFrame]:
    for other in container.streams:
        if other is not stream:
            other.discard = Discard.all
    decoded = False
    for packet in beating(container.demux(stream)):
        with suppress(av.InvalidDataError):  # As in a player, a damaged packet is a pause.
            for frame in stream.decode(packet):
                decoded = True
                yield frame
    if not decoded:
        raise InvalidRequest("the video's sound cannot be decoded")


def _resampled(frames: Iterator[AudioFrame]) -> Iterator[tuple[float | None, bytes]]:
    """Each frame's time and samples. A broadcast may change its layout or rate part-way."""
    form, resampler = None, AudioResampler()
    for frame in frames:
        if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
            resampler = AudioResampler("s16", "mono", SAMPLE_RATE)
        seconds = None if frame.pts is None else frame.time
        yield seconds, b"".join(part.to_ndarray().tobytes() for part in resampler.resample(frame))


def _write_in_time(
    pieces: Iterator[tuple[float | None, bytes]], origin: float, file: BinaryIO
) -> None:
    position: int | None = None
    for seconds, samples in pieces:
        due = (position or 0) if seconds is None else round((seconds - origin) * SAMPLE_RATE)
        jumps = position is None or due > position + _GAP_SAMPLES
        position = due if jumps or position is None else position
        if position > MAX_AUDIO_HOURS * 3600 * SAMPLE_RATE:
            raise OverLimit(f"the sound lasts over {MAX_AUDIO_HOURS} hours")
        if jumps:
            file.seek(max(position, 0) * SAMPLE.itemsize)
        file.write(samples[max(-position, 0) * SAMPLE.itemsize :])
        position += len(samples) // SAMPLE.itemsize
