"""The events that a reader reports, for a caller that keeps metrics."""

from collections.abc import Sequence


class DecodeObserver:
    """Receives a reader's events on its event loop. This base class ignores them all."""

    def on_ready(self, decoders: Sequence[str]) -> None:
        """These video decoders have passed their start-up check."""

    def on_media_decoded(self, decoder: str) -> None:
        """A whole video or image was decoded. Decoders that shared it are joined by "+"."""

    def on_frames_decoded(self, decoder: str, decoded: int, used: int) -> None:
        """A job decoded `decoded` frames to give the `used` frames that were asked for."""

    def on_fallback(self, decoder: str) -> None:
        """The CPU took over a video from this decoder."""

    def on_restart(self, decoder: str) -> None:
        """This GPU decoder's process is being replaced."""
