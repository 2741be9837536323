"""From a plan to its visual tokens: ask the cache, and only then decode and encode."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from typing import NamedTuple

import torch

from telecine_media.reader import IMAGE_DECODER, MediaReader
from telecine_proto import pb
from telecine_server import limits
from telecine_server.cache.visual_cache import VisualCache
from telecine_server.encode.batcher import Encoder, FrameKeeper
from telecine_server.inputs.planner import Plan
from telecine_server.models.checkpoint import digest
from telecine_server.models.family import Family
from telecine_server.models.vision import VisionFamily
from telecine_server.scheduler import Admission
from telecine_server.timing import Stopwatch


class Tokens(NamedTuple):
    key: str
    data: torch.Tensor
    receipt: pb.MediaReceipt


class Visuals:
    def __init__(
        self,
        family: Family,
        encoder: Encoder | FrameKeeper,
        reader: MediaReader,
        cache: VisualCache,
        replicas_on_host: int,
    ) -> None:
        self._family, self._reader, self._cache = family, reader, cache
        self._maker = encoder
        self._decoding = Admission(limits.DECODING_AT_ONCE)
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._memory = Admission(round(host_bytes * limits.HELD_SHARE_OF_MEMORY / replicas_on_host))

    def room_for(self, plans: Sequence[Plan]) -> AbstractAsyncContextManager[None]:
        """Waits until the host has memory for a query's tokens, beside those of other queries."""
        sizes = {
            self._key(plan): self._maker.nbytes(
                plan.layout, len(plan.video.frames.frame_indices) if plan.video else 1
            )
            for plan in plans
        }
        return self._memory.enter(frozenset(sizes), sum(sizes.values()))

    @asynccontextmanager
    async def hold(self, plan: Plan, stopwatch: Stopwatch) -> AsyncIterator[Tokens]:
        """The plan's tokens, pinned in the cache until the block ends."""
        receipt = pb.MediaReceipt(
            media_id=plan.file.id,
            plan=plan.video.frames if plan.video else None,
            visual_tokens=plan.layout.tokens,
        )

        async def make() -> torch.Tensor:
            async with stopwatch.waiting_for(self._decoding.turn()):
                tokens, receipt.decoder = await plan.file.if_unchanged(self._make(plan, stopwatch))
            return tokens

        key = self._key(plan)
        async with self._cache.hold(key, make, stopwatch) as entry:
            receipt.visual_cache = pb.VisualCache.Value(f"VISUAL_CACHE_{entry.source.upper()}")
            yield Tokens(key, entry.tokens, receipt)

    def _key(self, plan: Plan) -> str:
        family, video = self._family, plan.video
        assert isinstance(family, VisionFamily)
        return digest(
            {
                "media": plan.file.id,
                "video": video
                and {
                    "stream": video.index.track.stream,
                    "frames": list(video.frames.frame_indices),
                    "sizes": plan.layout.steps and plan.layout.steps.sizes,
                    "colour": video.route.colour,
                    "pixels": self._maker.pixels_name,
                },
                "pixel_code": [family.pixel_code_version, family.device.type],
                "dtype": family.precision.vision,
                "vision": family.content_digest(plan.layout.kind),
            }
        )

    async def _make(self, plan: Plan, stopwatch: Stopwatch) -> tuple[torch.Tensor, str]:
        """The tokens, and the decoders that ran."""
        if not plan.video:
            image, seconds = await self._reader.image(plan.file.path)
            stopwatch.add("decode", seconds)
            return await self._maker.image(image, plan.layout, stopwatch), IMAGE_DECODER
        index, indices = plan.video.index, list(plan.video.frames.frame_indices)
        read = self._reader.frames(plan.file.path, index, indices, plan.video.route)
        async with aclosing(aiter(read)) as frames:
            made = await self._maker.video(
                frames, len(indices), index.track, plan.layout, stopwatch
            )
        stopwatch.add("decode", read.seconds)
        return made, read.decoder
