"""Tells from a file's own framing that it was cut short, or is no video at all.

FFmpeg reads a truncated file as the shorter video that it holds, and says nothing.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from telecine_media.errors import InvalidRequest

_NON_VIDEO_SIGNATURES = {
    rb"\Z": "empty",
    rb"RIFF....WAVE|ID3|fLaC|\xff[\xf1\xf3\xf9\xfb]": "sound only, with no video track",
    rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP": "a still image",
    rb"PK\x03\x04": "a ZIP archive",
    rb"(?i:\s*<(!doctype|html|\?xml))": "a web page, as a failed download leaves",
    rb"version https://git-lfs": "a Git LFS pointer, and not the file that it stands for",
    rb"#EXTM3U|ffconcat": "a playlist, and playlists are not followed",
}
_MAX_BOXES = 10**6
_SEGMENT = b"\x18\x53\x80\x67"
_TS_SYNC = b"G"


def identify_non_video(path: str) -> str | None:
    """Says what the file is, if its first bytes show that it is not a video."""
    with Path(path).open("rb") as file:
        start = file.read(64)
    for signature, description in _NON_VIDEO_SIGNATURES.items():
        if re.match(signature, start, re.S):
            return description
    return None


def check_not_truncated(path: str, container: str) -> None:
    if container not in _IS_TRUNCATED:
        return
    with Path(path).open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        if _IS_TRUNCATED[container](file, size):
            raise InvalidRequest(f"the video is truncated: it stops part-way, at {size} bytes")


def _read(file: BinaryIO, position: int, count: int) -> bytes:
    file.seek(max(position, 0))
    return file.read(count)


def _mp4_is_truncated(file: BinaryIO, size: int) -> bool:
    """Phones append data of their own, so only a box that holds video counts as cut."""
    position = 0
    for _ in range(_MAX_BOXES):
        header = _read(file, position, 16)
        length = int.from_bytes(header[:4])
        length = int.from_bytes(header[8:]) if length == 1 else length
        if length < 8 or position + length >= size:
            return position + length > size and header[4:8] in (b"mdat", b"moof", b"moov")
        position += length
    return False


def _matroska_is_truncated(file: BinaryIO, size: int) -> bool:
    start = _read(file, 0, 256)
    at = start.find(_SEGMENT) + len(_SEGMENT)  # Of the segment's length, a variable-width integer.
    if _SEGMENT not in start or at >= len(start):
        return False
    width = 9 - start[at].bit_length()
    unknown = (1 << 7 * width) - 1  # As a live recording leaves it.
    length = int.from_bytes(start[at : at + width]) & unknown
    return length != unknown and at + width + length > size


def _avi_is_truncated(file: BinaryIO, size: int) -> bool:
    position = 0
    while (header := _read(file, position, 8))[:4] == b"RIFF":
        length = int.from_bytes(header[4:], "little")
        if length == 0xFFFFFFFF:  # Written to a pipe.
            return False
        position += 8 + length
    return position > size


def _flv_is_truncated(file: BinaryIO, size: int) -> bool:
    """Each tag is followed by its own length."""
    length = int.from_bytes(_read(file, size - 4, 4))
    return length > size or int.from_bytes(_read(file, size - 3 - length, 3)) + 11 != length


def _transport_stream_is_truncated(file: BinaryIO, size: int) -> bool:
    """A transport stream states no length, so only a cut inside a packet shows."""
    return not any(
        _read(file, size - last, 1) == _read(file, size - last - step, 1) == _TS_SYNC
        for last, step in ((188, 188), (188, 192), (204, 204))
    )


_IS_TRUNCATED: dict[str, Callable[[BinaryIO, int], bool]] = {
    "mov": _mp4_is_truncated,
    "matroska": _matroska_is_truncated,
    "avi": _avi_is_truncated,
    "flv": _flv_is_truncated,
    "mpegts": _transport_stream_is_truncated,
}
