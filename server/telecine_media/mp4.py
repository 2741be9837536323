"""Reads the one part of an MP4's sample table that PyAV does not expose (ISO/IEC 14496-12)."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

Span = tuple[int, int]


def composition_offsets(path: str, track_id: int, sample_count: int) -> NDArray[np.int64] | None:
    """Each sample's presentation time less its decoding time.

    None unless the file is unfragmented and its table has exactly `sample_count` samples.
    """
    with Path(path).open("rb") as file:
        try:
            movie = next(_find(file, (0, file.seek(0, os.SEEK_END)), b"moov"))
            if any(_find(file, movie, b"mvex")):
                return None
            track = next(t for t in _find(file, movie, b"trak") if _id(file, t) == track_id)
            table = next(_find(file, track, b"mdia", b"minf", b"stbl"))
            if not (box := next(_find(file, table, b"ctts"), None)):
                return np.zeros(sample_count, np.int64)
            file.seek(box[0] + 8)  # Past the version, flags and entry count.
            runs = np.frombuffer(file.read(box[1] - box[0] - 8), ">i4").reshape(-1, 2)
            counts, offsets = runs.T.astype(np.int64)
            return np.repeat(offsets, counts) if counts.sum() == sample_count else None
        except (StopIteration, ValueError, struct.error):
            return None


def _id(file: BinaryIO, track: Span) -> int | None:
    for start, _ in _find(file, track, b"tkhd"):
        file.seek(start)
        header = file.read(24)
        return int(struct.unpack_from(">i", header, 20 if header[:1] == b"\1" else 12)[0])
    return None


def _find(file: BinaryIO, within: Span, name: bytes, *inner: bytes) -> Iterator[Span]:
    """The contents of each box at this path of names."""
    position, end = within
    while position + 8 <= end:
        file.seek(position)
        size, kind = struct.unpack(">I4s", file.read(8))
        if size == 1:
            (size,) = struct.unpack(">Q", file.read(8))
        if size < 8 or position + size > end:
            return
        if kind == name:
            span = (file.tell(), position + size)
            yield from _find(file, span, *inner) if inner else [span]
        position += size
