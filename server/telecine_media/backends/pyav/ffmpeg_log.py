"""Detects damage that FFmpeg skips over and reports only in its log."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import av.logging

from telecine_media.errors import InvalidRequest

# By the demuxer or decoder that logs them.
_DAMAGE_PATTERNS = {
    # It skips to the next cluster that it can parse.
    "matroska,webm": (av.logging.ERROR, re.compile("")),
    # It gives up on the slice, whose part of the picture is then whatever the buffer held before.
    "hevc": (
        av.logging.WARNING,
        re.compile(r"outside the valid range|CABAC_MAX_BIN|undecodable NALU: ([0-5]|1[69]|2[01])$"),
    ),
}


class _LogLevel:
    """Keeps FFmpeg's log on while any thread listens, since its level is process-wide."""

    def __init__(self) -> None:
        self._lock, self._listeners = threading.Lock(), 0

    @contextmanager
    def at(self, level: int) -> Iterator[None]:
        with self._lock:
            self._listeners += 1
            av.logging.set_level(level)
            av.logging.set_skip_repeated(False)
        try:
            yield
        finally:
            with self._lock:
                self._listeners -= 1
                if not self._listeners:
                    av.logging.set_level(None)


_log_level = _LogLevel()


@contextmanager
def check_ffmpeg_log(source: str) -> Iterator[None]:
    """Raises after the block if this demuxer or decoder logged damage during it.

    Close no decoder in the block: waiting for a thread that logs to Python would deadlock.
    """
    if source not in _DAMAGE_PATTERNS:
        yield
        return
    level, pattern = _DAMAGE_PATTERNS[source]
    with _log_level.at(level), av.logging.Capture(local=True) as logged:
        yield
    for _, name, message in logged:
        if name == source and pattern.search(message):
            raise InvalidRequest(f"the video is damaged or truncated: {message.strip()}")
