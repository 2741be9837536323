"""The general route's encoder, which keeps frames for vLLM to encode."""

import asyncio
from collections.abc import AsyncIterable

import torch

from telecine_media.frame import Frame, as_rgb
from telecine_media.index import Track
from telecine_server.core import MediaKind, MediaLayout, MediaPlan
from telecine_server.encode.base import VisualEncoder
from telecine_server.models.resize import resize_frames
from telecine_server.timing import Stopwatch


class FramePassthrough(VisualEncoder):
    """Gives [frames, height, width, 3] of RGB in place of embeddings."""

    pixels_name = "frames"
    pixel_code_version = 1

    def _content_digest(self, kind: MediaKind) -> str:
        return "frames"

    def nbytes(self, plan: MediaPlan) -> int:
        assert plan.layout.steps
        height, width = plan.layout.steps.patch
        count = len(plan.video.frames.frame_indices) if plan.video else 1
        return count * height * width * 3

    async def encode_image(
        self, image: Frame, layout: MediaLayout, stopwatch: Stopwatch
    ) -> torch.Tensor:
        return torch.as_tensor(image)[None]

    async def encode_video(
        self,
        frames: AsyncIterable[Frame],
        count: int,
        track: Track,
        layout: MediaLayout,
        stopwatch: Stopwatch,
    ) -> torch.Tensor:
        steps = layout.steps
        assert steps
        output = torch.empty(count, *steps.patch, 3, dtype=torch.uint8)
        slots = iter(output)

        def store(frame: Frame) -> None:
            # On the host, since this route has no share of the GPU's memory to convert in.
            rgb = torch.as_tensor(as_rgb(torch.as_tensor(frame).cpu(), track))
            (resized,) = resize_frames(rgb[None], steps.sizes, steps.resample)
            next(slots).copy_(resized.permute(1, 2, 0))

        async for frame in frames:
            with stopwatch.stage("pixels"):
                await asyncio.to_thread(store, frame)
        return output
