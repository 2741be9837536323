"""Reads media through the workers: indexes, frames, images and sound."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from telecine_media.backends.base import REFERENCE, Frame, decoder_class
from telecine_media.errors import InvalidRequest
from telecine_media.index import FrameIndex, Track
from telecine_media.video_read import Route, VideoRead
from telecine_media.workers.pool import WorkerPool
from telecine_media.workers.process import Message
from telecine_media.workers.scheduler import Ticket
from telecine_server import metrics

IMAGE_DECODER = "pillow"


class MediaReader:
    def __init__(self, pool: WorkerPool, video_decoders: list[str], want_planes: bool) -> None:
        self.pool, self.video_decoders, self._want_planes = pool, video_decoders, want_planes

    def route(self, track: Track) -> Route:
        refusals = {
            name: decoder_class(name).refusal(track, self.pool.gpus[name])
            for name in self.video_decoders
        }
        if not (names := [name for name, refusal in refusals.items() if not refusal]):
            raise InvalidRequest("; ".join(f"{name} {why}" for name, why in refusals.items()))
        # Two decoders share a video only if it has runs, and if neither would hide damage in one.
        if not track.seekable or decoder_class(names[0]).conceals_damage(track):
            names = names[-1:]
        name, decoder = names[0], decoder_class(names[0])
        if not self.pool.gpus[name]:
            planes = self._want_planes and track.is_420 and decoder.gives_planes
            return Route(names, planes, "planes" if planes else f"{name}-cpu")
        if decoder.gpu_layout == "ycbcr":  # Its chroma is interpolated, unlike the reference's.
            return Route(names, True, f"{name}-planes")
        return Route(names, True, "planes", fallback=REFERENCE)

    async def index(self, path: Path) -> FrameIndex:
        result, pts = await self._one_array("probe_video", path)
        return FrameIndex(Track(**result["track"]), pts, np.array(result["keyframes"], np.int64))

    async def image_size(self, path: Path) -> tuple[int, int]:
        result = await self.pool.run(Ticket([REFERENCE]), {"job": "probe_image", "path": str(path)})
        width, height = result["size"]
        return width, height

    async def image(self, path: Path) -> tuple[Frame, float]:
        """The image, and the seconds that decoding it took."""
        result, pixels = await self._one_array("decode_image", path)
        metrics.DECODES.labels(IMAGE_DECODER).inc()
        return pixels, result["seconds"]

    async def sound(self, path: Path, target: Path) -> None:
        """Fill an empty file with the video's sound, in the form that `decode.sound` gives."""
        job = {"job": "decode_sound", "path": str(path), "target": str(target)}
        await self.pool.run(Ticket([REFERENCE]), job)

    async def _one_array(self, job: str, path: Path) -> tuple[Message, Any]:
        arrays = asyncio.Queue[Any]()
        result = await self.pool.run(
            Ticket([REFERENCE]), {"job": job, "path": str(path)}, arrays.put
        )
        return result, arrays.get_nowait()

    def frames(
        self, path: Path, index: FrameIndex, indices: Sequence[int], route: Route | None = None
    ) -> VideoRead:
        """The frames at ascending, distinct indices."""
        return VideoRead(self.pool, path, index, indices, route or self.route(index.track))
