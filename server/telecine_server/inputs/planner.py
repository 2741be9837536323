"""Decides an image's or video's frames, sizes and place in the prompt, from its metadata alone."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial

from telecine_media.frame_sampling import FrameSampling, plan_frames
from telecine_media.index import FrameIndex
from telecine_media.limits import MAX_FRAMES
from telecine_media.reader import DecodePlan, MediaReader
from telecine_proto import pb
from telecine_server.errors import InvalidRequest, OverLimit
from telecine_server.inputs.context_budget import frames_that_fit, room_for_video
from telecine_server.inputs.media_file import MediaFile
from telecine_server.models.family import Family, Layout
from telecine_server.single_flight import Memo

_KEPT_INDEXES = 1024  # An hour at 30 frames a second takes under 1 MB.
_KEPT_LAYOUTS = 64  # The longest take 3 MB.


@dataclass(frozen=True)
class VideoPlan:
    index: FrameIndex
    sampling: FrameSampling
    frames: pb.FramePlan
    route: DecodePlan


@dataclass(frozen=True)
class Plan:
    file: MediaFile
    layout: Layout
    video: VideoPlan | None = None


class Planner:
    def __init__(self, family: Family, reader: MediaReader) -> None:
        self._family, self._reader = family, reader
        self._indexes = Memo[FrameIndex](_KEPT_INDEXES)
        self._images = Memo[Layout](_KEPT_LAYOUTS)
        self._videos = Memo[tuple[Layout, VideoPlan]](_KEPT_LAYOUTS)

    async def image(self, file: MediaFile) -> Plan:
        async def lay_out() -> Layout:
            size = await file.if_unchanged(self._reader.image_size(file.path))
            with _processor_refusing():
                return await asyncio.to_thread(self._family.image_layout, *size)

        return Plan(file, await self._images.get(file.id, lay_out))

    async def video(self, file: MediaFile, video: pb.Video) -> Plan:
        settings = {f.name: value for f, value in video.ListFields() if f.name != "media"}
        sampling = FrameSampling(**settings)

        async def lay_out() -> tuple[Layout, VideoPlan]:
            index = await self._indexes.get(
                file.id, lambda: file.if_unchanged(self._reader.index(file.path))
            )
            return await asyncio.to_thread(self.lay_out, index, sampling)

        key = file.id, pb.Video(**settings).SerializeToString()
        return Plan(file, *await self._videos.get(key, lay_out))

    def lay_out(self, index: FrameIndex, sampling: FrameSampling) -> tuple[Layout, VideoPlan]:
        is_chosen = (
            sampling.frame_count or sampling.fps or sampling.times or self._family.options.video
        )
        room = None if is_chosen else room_for_video(self._family)
        if room:
            indices, layout = self._pick_within(room, index, sampling)
        else:
            indices, layout = self._pick(index, sampling)
        frames = pb.FramePlan(**asdict(plan_frames(index, indices, sampling)))
        return layout, VideoPlan(index, sampling, frames, self._reader.plan_decode(index.track))

    def length(self, index: FrameIndex, sampling: FrameSampling) -> int:
        """The tokens that the video would add to a prompt."""
        return self._family.length_of(self.lay_out(index, sampling)[0])

    def _pick_within(
        self, room: int, index: FrameIndex, sampling: FrameSampling
    ) -> tuple[list[int], Layout]:
        """The model's own frames, or fewer if those are over its context or the server's limits."""
        try:
            indices, layout = self._pick(index, sampling)
            if self._family.length_of(layout) <= room:
                return indices, layout
            too_many = len(indices)
        except (InvalidRequest, OverLimit):
            # Some models' rules have no upper limit. Any other refusal is raised again below.
            with _processor_refusing():
                too_many = min(len(self._family.pick_frames(index)), MAX_FRAMES + 1)
        count = frames_that_fit(sampling, partial(self.length, index), room, too_many)
        return self._pick(index, replace(sampling, frame_count=count or None))

    def _pick(self, index: FrameIndex, sampling: FrameSampling) -> tuple[list[int], Layout]:
        with _processor_refusing():
            indices = sampling.pick(index, self._family.pick_frames)
            return indices, self._family.video_layout(index, indices, sampling.size(index.track))


@contextmanager
def _processor_refusing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidRequest(f"the model's processor refuses it: {error}") from error
