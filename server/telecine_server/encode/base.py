"""The interface of an encoder, and the decoding that the visual encoders share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from contextlib import aclosing
from typing import NamedTuple

import torch

from telecine_media.frame import Frame
from telecine_media.index import Track
from telecine_media.reader import IMAGE_DECODER, MediaReader
from telecine_server.core import MediaKind, MediaLayout, MediaPlan
from telecine_server.models.checkpoint import digest
from telecine_server.models.config import ModelConfig
from telecine_server.timing import Stopwatch


class EncoderOutput(NamedTuple):
    data: torch.Tensor
    decoder: str  # The decoders that ran, such as "nvdec+pyav".


class Encoder(ABC):
    """Makes what is cached of one modality of a planned file."""

    @abstractmethod
    def cache_key(self, plan: MediaPlan) -> str:
        """Returns a name for all that decides the output."""

    @abstractmethod
    def nbytes(self, plan: MediaPlan) -> int:
        """Returns the size that the output will have."""

    @abstractmethod
    async def encode(
        self, plan: MediaPlan, reader: MediaReader, stopwatch: Stopwatch
    ) -> EncoderOutput:
        """Decodes the file and encodes it."""


class VisualEncoder(Encoder):
    """An encoder of images and of videos' frames."""

    # These go into the cache key, as do `_content_digest` and the model's device and dtype.
    pixels_name: str
    pixel_code_version: int

    def __init__(self, config: ModelConfig) -> None:
        self._device, self._dtype = config.device, config.precision.vision

    def cache_key(self, plan: MediaPlan) -> str:
        """The keys of this dictionary are part of the cache folder's format."""
        video = None
        if plan.video:
            assert plan.layout.steps
            video = {
                "stream": plan.video.index.track.stream,
                "frames": plan.video.frames.frame_indices,
                "sizes": plan.layout.steps.sizes,
                "colour": plan.video.decode.colour,
                "pixels": self.pixels_name,
            }
        return digest(
            {
                "media": plan.file.id,
                "video": video,
                "pixel_code": [self.pixel_code_version, self._device.type],
                "dtype": self._dtype,
                "vision": self._content_digest(plan.layout.kind),
            }
        )

    async def encode(
        self, plan: MediaPlan, reader: MediaReader, stopwatch: Stopwatch
    ) -> EncoderOutput:
        if not plan.video:
            image, seconds = await reader.image(plan.file.path)
            stopwatch.add("decode", seconds)
            data = await self.encode_image(image, plan.layout, stopwatch)
            return EncoderOutput(data, IMAGE_DECODER)
        index, indices = plan.video.index, plan.video.frames.frame_indices
        uses = Counter(indices)
        read = reader.frames(plan.file.path, index, list(uses), plan.video.decode)
        async with aclosing(aiter(read)) as decoded:
            frames = _repeated(decoded, uses.values()) if len(uses) < len(indices) else decoded
            data = await self.encode_video(
                frames, len(indices), index.track, plan.layout, stopwatch
            )
        stopwatch.add("decode", read.seconds)
        return EncoderOutput(data, read.decoder)

    @abstractmethod
    def _content_digest(self, kind: MediaKind) -> str: ...

    @abstractmethod
    async def encode_image(
        self, image: Frame, layout: MediaLayout, stopwatch: Stopwatch
    ) -> torch.Tensor: ...

    @abstractmethod
    async def encode_video(
        self,
        frames: AsyncIterable[Frame],
        count: int,
        track: Track,
        layout: MediaLayout,
        stopwatch: Stopwatch,
    ) -> torch.Tensor: ...


async def _repeated(frames: AsyncIterable[Frame], counts: Iterable[int]) -> AsyncIterator[Frame]:
    remaining = iter(counts)
    async for frame in frames:
        for _ in range(next(remaining)):
            yield frame
