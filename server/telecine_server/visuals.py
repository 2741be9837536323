"""From a media file to its visual tokens: plan, ask the cache, and only then decode and encode."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from telecine_proto import pb
from telecine_server import limits
from telecine_server.cache.visual_cache import MISS, VisualCache
from telecine_server.decode.decoder import Frame, decoder_class
from telecine_server.decode.index import FrameIndex
from telecine_server.decode.reader import IMAGE_DECODER, MediaReader
from telecine_server.encoder import Encoder
from telecine_server.errors import InvalidRequest, ServerError
from telecine_server.media.file import MediaFile
from telecine_server.models.checkpoint import digest
from telecine_server.models.family import Family, Layout
from telecine_server.single_flight import Memo
from telecine_server.timing import Stopwatch

log = logging.getLogger(__name__)

_KEPT_INDEXES = 1024  # An hour at 30 frames a second takes under 1 MB.


@dataclass(frozen=True)
class Plan:
    file: MediaFile
    layout: Layout
    decoders: list[str]  # Preferred first.
    index: FrameIndex | None = None  # An image has neither of these.
    frames: pb.FramePlan | None = None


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
        return Plan(file, self._family.image_layout(*size), [IMAGE_DECODER])

    async def plan_video(self, file: MediaFile, video: pb.Video) -> Plan:
        counted = video.HasField("frame_count")
        if counted and not 1 <= video.frame_count <= limits.MAX_FRAMES:
            raise InvalidRequest(
                f"frame_count must be from 1 to {limits.MAX_FRAMES}, not {video.frame_count}"
            )
        index = await self._indexes.get(
            file.id, lambda: file.if_unchanged(self._reader.index(file.path))
        )
        indices = (
            index.spread_evenly(video.frame_count) if counted else self._family.pick_frames(index)
        )
        frames = pb.FramePlan(
            frame_indices=indices,
            timestamps=index.timestamps(indices),
            frame_count=index.frame_count,
            duration_seconds=index.duration,
            width=index.track.width,
            height=index.track.height,
        )
        layout = self._family.video_layout(index, indices)
        return Plan(file, layout, self._reader.decoders_for(index.track), index, frames)

    @asynccontextmanager
    async def hold(self, plan: Plan, stopwatch: Stopwatch) -> AsyncIterator[Tokens]:
        """The plan's tokens, pinned in the cache until the block ends."""
        async with AsyncExitStack() as stack:
            for decoder in plan.decoders:
                key = self._key(plan, decoder)
                make = partial(self._make, plan, decoder, stopwatch)
                try:
                    entry = await stack.enter_async_context(self._cache.hold(key, make, stopwatch))
                    break
                except ServerError as error:
                    if decoder == plan.decoders[-1]:
                        raise
                    log.warning(
                        "%s failed on %s; trying the next: %s", decoder, plan.file.id, error
                    )
            receipt = pb.MediaReceipt(
                media_id=plan.file.id,
                plan=plan.frames,
                visual_tokens=plan.layout.tokens,
                visual_cache=pb.VisualCache.Value(f"VISUAL_CACHE_{entry.source.upper()}"),
                decoder=decoder if entry.source == MISS else "",
            )
            yield Tokens(key, entry.tokens, receipt)

    def _key(self, plan: Plan, decoder: str) -> str:
        family = self._family
        return digest(
            {
                "media": plan.file.id,
                "stream": plan.index and plan.index.track.stream,
                "frames": plan.frames and list(plan.frames.frame_indices),
                "pixel_size": plan.layout.pixel_size,
                "colour": decoder_class(decoder).colour_route if plan.index else decoder,
                "pixel_code": [family.pixel_code_version, family.device.type],
                "dtype": family.precision.vision,
                "vision": family.vision_digest,
            }
        )

    async def _make(self, plan: Plan, decoder: str, stopwatch: Stopwatch) -> torch.Tensor:
        frames = self._frames(plan, decoder, stopwatch)
        async with stopwatch.waiting_for(self._decoding), aclosing(frames):
            encoding = self._encoder.encode(frames, plan.layout, stopwatch)
            tokens = await plan.file.if_unchanged(encoding)
        # A wrong shape would kill vLLM's whole engine, not just the request.
        if tokens.shape != (plan.layout.tokens, self._family.hidden_size):
            raise RuntimeError(f"planned {plan.layout.tokens} visual tokens, made {tokens.shape}")
        return tokens

    def _frames(
        self, plan: Plan, decoder: str, stopwatch: Stopwatch
    ) -> AsyncGenerator[Frame, None]:
        if plan.index and plan.frames:
            indices = list(plan.frames.frame_indices)
            return self._reader.frames(plan.file.path, plan.index, indices, decoder, stopwatch)
        return self._reader.image(plan.file.path, stopwatch)
