"""From a media file to its visual tokens: plan, ask the cache, and only then decode and encode."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from telecine_proto import pb
from telecine_server import limits
from telecine_server.cache.visual_cache import VisualCache
from telecine_server.decode.index import FrameIndex
from telecine_server.decode.reader import IMAGE_DECODER, MediaReader
from telecine_server.decode.sampling import Sampling
from telecine_server.decode.video_read import Route
from telecine_server.encoder import Encoder
from telecine_server.media.file import MediaFile
from telecine_server.models.checkpoint import digest
from telecine_server.models.family import Family, Layout
from telecine_server.single_flight import Memo
from telecine_server.timing import Stopwatch

_KEPT_INDEXES = 1024  # An hour at 30 frames a second takes under 1 MB.


@dataclass(frozen=True)
class VideoPlan:
    index: FrameIndex
    frames: pb.FramePlan
    route: Route


@dataclass(frozen=True)
class Plan:
    file: MediaFile
    layout: Layout
    video: VideoPlan | None = None


class Tokens(NamedTuple):
    key: str
    embeddings: torch.Tensor
    receipt: pb.MediaReceipt


class Visuals:
    def __init__(self, family: Family, reader: MediaReader, cache: VisualCache) -> None:
        self._family, self._reader, self._cache = family, reader, cache
        self._encoder = Encoder(family)
        self._indexes = Memo[FrameIndex](_KEPT_INDEXES)
        self._image_sizes = Memo[tuple[int, int]](_KEPT_INDEXES)
        self._decoding = asyncio.Semaphore(limits.DECODING_AT_ONCE)

    async def plan_image(self, file: MediaFile) -> Plan:
        size = await self._image_sizes.get(
            file.id, lambda: file.if_unchanged(self._reader.image_size(file.path))
        )
        return Plan(file, self._family.image_layout(*size))

    async def plan_video(self, file: MediaFile, video: pb.Video) -> Plan:
        sampling = Sampling(**{f.name: v for f, v in video.ListFields() if f.name != "media"})
        index = await self._indexes.get(
            file.id, lambda: file.if_unchanged(self._reader.index(file.path))
        )
        indices = sampling.pick(index, self._family.pick_frames)
        height, width = sampling.size(index.track)
        frames = pb.FramePlan(
            frame_indices=indices,
            timestamps=index.timestamps(indices),
            frame_count=index.frame_count,
            duration_seconds=index.duration,
            width=width,
            height=height,
        )
        layout = self._family.video_layout(index, indices, (height, width))
        return Plan(file, layout, VideoPlan(index, frames, self._reader.route(index.track)))

    @asynccontextmanager
    async def hold(self, plan: Plan, stopwatch: Stopwatch) -> AsyncIterator[Tokens]:
        """The plan's tokens, pinned in the cache until the block ends."""
        receipt = pb.MediaReceipt(
            media_id=plan.file.id,
            plan=plan.video.frames if plan.video else None,
            visual_tokens=plan.layout.tokens,
        )

        async def make() -> torch.Tensor:
            async with stopwatch.waiting_for(self._decoding):
                tokens, receipt.decoder = await plan.file.if_unchanged(self._make(plan, stopwatch))
            # A wrong shape would kill vLLM's whole engine, not just the request.
            if tokens.shape != (plan.layout.tokens, self._family.hidden_size):
                raise RuntimeError(f"planned {plan.layout.tokens} tokens, made {tokens.shape}")
            return tokens

        key = self._key(plan)
        async with self._cache.hold(key, make, stopwatch) as entry:
            receipt.visual_cache = pb.VisualCache.Value(f"VISUAL_CACHE_{entry.source.upper()}")
            yield Tokens(key, entry.tokens, receipt)

    def _key(self, plan: Plan) -> str:
        family, video = self._family, plan.video
        return digest(
            {
                "media": plan.file.id,
                "video": video
                and {
                    "stream": video.index.track.stream,
                    "frames": list(video.frames.frame_indices),
                    "sizes": plan.layout.steps and plan.layout.steps.sizes,
                    "colour": video.route.colour,
                    "pixels": self._encoder.video_pixels.name,
                },
                "pixel_code": [family.pixel_code_version, family.device.type],
                "dtype": family.precision.vision,
                "vision": family.vision_digest,
            }
        )

    async def _make(self, plan: Plan, stopwatch: Stopwatch) -> tuple[torch.Tensor, str]:
        """The tokens, and the decoders that ran."""
        if not plan.video:
            image, seconds = await self._reader.image(plan.file.path)
            stopwatch.add("decode", seconds)
            return await self._encoder.encode_image(image, stopwatch), IMAGE_DECODER
        index, frames, route = plan.video.index, plan.video.frames, plan.video.route
        read = self._reader.frames(plan.file.path, index, list(frames.frame_indices), route)
        assert plan.layout.steps
        async with aclosing(aiter(read)) as decoded:
            tokens = await self._encoder.encode_video(
                decoded, index.track, plan.layout.steps, stopwatch
            )
        stopwatch.add("decode", read.seconds)
        return tokens, read.decoder
