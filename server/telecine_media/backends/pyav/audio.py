"""Decodes a video's audio to a file, so that its length costs no memory."""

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

from telecine_media._heartbeat import with_heartbeat
from telecine_media.audio import MAX_AUDIO_HOURS, SAMPLE, SAMPLE_RATE
from telecine_media.backends.pyav.container import (
    check_codec,
    open_container,
    translate_ffmpeg_errors,
)
from telecine_media.backends.pyav.probe import first_frame_seconds
from telecine_media.errors import InvalidRequest, OverLimit

# Containers round timestamps. A smaller step forward than this is not a gap in the audio.
_GAP_SAMPLES = SAMPLE_RATE // 10


def write_audio(path: str, target: str) -> None:
    """Writes the audio so that sample 0 is at the first frame, and gaps are silence.

    Nothing is written for a video with no audio.
    """
    with translate_ffmpeg_errors():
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
    for packet in with_heartbeat(container.demux(stream)):
        with suppress(av.InvalidDataError):  # As in a player, a damaged packet is a gap.
            for frame in stream.decode(packet):
                decoded = True
                yield frame
    if not decoded:
        raise InvalidRequest("the video's sound cannot be decoded")


def _resampled(frames: Iterator[AudioFrame]) -> Iterator[tuple[float | None, bytes]]:
    """Yields each frame's time and samples. A broadcast may change its layout or rate part-way."""
    previous_format, resampler = None, AudioResampler()
    for frame in frames:
        frame_format = frame.format.name, frame.layout.name, frame.sample_rate
        if frame_format != previous_format:
            previous_format = frame_format
            resampler = AudioResampler("s16", "mono", SAMPLE_RATE)
        seconds = None if frame.pts is None else frame.time
        yield seconds, b"".join(part.to_ndarray().tobytes() for part in resampler.resample(frame))


def _write_in_time(
    pieces: Iterator[tuple[float | None, bytes]], origin: float, file: BinaryIO
) -> None:
    position = 0  # In samples. It is negative for audio before the first frame, which is dropped.
    for number, (seconds, samples) in enumerate(pieces):
        due = position if seconds is None else round((seconds - origin) * SAMPLE_RATE)
        jumps = number == 0 or due > position + _GAP_SAMPLES
        if jumps:
            position = due
        if position > MAX_AUDIO_HOURS * 3600 * SAMPLE_RATE:
            raise OverLimit(f"the sound lasts over {MAX_AUDIO_HOURS} hours")
        if jumps:
            file.seek(max(position, 0) * SAMPLE.itemsize)
        file.write(samples[max(-position, 0) * SAMPLE.itemsize :])
        position += len(samples) // SAMPLE.itemsize
