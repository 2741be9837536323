"""Tells from a file's own framing that it was cut short, or is no video at all.

FFmpeg reads a truncated file as the shorter video that it holds, and says nothing.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from telecine_media.errors import InvalidRequest

_OTHER_THINGS = {
    rb"\Z": "empty",
    rb"RIFF....WAVE|ID3|fLaC|\xff[\xf1\xf3\xf9\xfb]": "sound only, with no video track",
    rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP": "a still image",
    rb"PK\x03\x04": "a ZIP archive",
    rb"(?i:\s*<(!doctype|html|\?xml))": "a web page, as a failed download leaves",
    rb"version https://git-lfs": "a Git LFS pointer, and not the file that it stands for",
    rb"#EXTM3U|ffconcat": "a playlist, and playlists are not followed",
}
_MOST_PIECES = 10**6
_SEGMENT = b"\x18\x53\x80\x67"
_TS_SYNC = b"G"


def what_else(path: str) -> str | None:
    with Path(path).open("rb") as file:
        start = file.read(64)
    return next((what for sign, what in _OTHER_THINGS.items() if re.match(sign, start, re.S)), None)


def check_whole(path: str, container: str) -> None:
    if is_cut := _CHECKS.get(container):
        with Path(path).open("rb") as file:
            if is_cut(file, size := file.seek(0, os.SEEK_END)):
                raise InvalidRequest(f"the video is truncated: it stops part-way, at {size} bytes")


def _read(file: BinaryIO, position: int, count: int) -> bytes:
    file.seek(max(position, 0))
    return file.read(count)


def _mp4(file: BinaryIO, size: int) -> bool:
    """Phones append data of their own, so only a box that holds video counts as cut."""
    position = 0
    for _ in range(_MOST_PIECES):
        header = _read(file, position, 16)
        length = int.from_bytes(header[:4])
        length = int.from_bytes(header[8:]) if length == 1 else length
        if length < 8 or position + length >= size:
            return position + length > size and header[4:8] in (b"mdat", b"moof", b"moov")
        position += length
    return False


def _matroska(file: BinaryIO, size: int) -> bool:
    start = _read(file, 0, 256)
    if (at := start.find(_SEGMENT) + len(_SEGMENT)) < len(_SEGMENT) or at >= len(start):
        return False
    width = 9 - start[at].bit_length()
    unknown = (1 << 7 * width) - 1  # As a live recording leaves it.
    length = int.from_bytes(start[at : at + width]) & unknown
    return length != unknown and at + width + length > size


def _avi(file: BinaryIO, size: int) -> bool:
    position = 0
    while (header := _read(file, position, 8))[:4] == b"RIFF":
        if (length := int.from_bytes(header[4:], "little")) == 0xFFFFFFFF:  # Written to a pipe.
            return False
        position += 8 + length
    return position > size


def _flv(file: BinaryIO, size: int) -> bool:
    """Each tag is followed by its own length."""
    length = int.from_bytes(_read(file, size - 4, 4))
    return length > size or int.from_bytes(_read(file, size - 3 - length, 3)) + 11 != length


def _transport_stream(file: BinaryIO, size: int) -> bool:
    """It states no length, so only a cut inside a packet shows."""
    return not any(
        _read(file, size - last, 1) == _read(file, size - last - step, 1) == _TS_SYNC
        for last, step in ((188, 188), (188, 192), (204, 204))
    )


_CHECKS: dict[str, Callable[[BinaryIO, int], bool]] = {
    "mov": _mp4,
    "matroska": _matroska,
    "avi": _avi,
    "flv": _flv,
    "mpegts": _transport_stream,
}
