"""Plans a request from its text and its files' metadata, and refuses one that cannot fit."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import NamedTuple

from telecine_media.frame_sampling import FrameSampling, plan_frames
from telecine_media.index import FrameIndex
from telecine_media.reader import MediaReader
from telecine_server.core import MediaLayout, MediaPart, MediaPlan, Request, VideoPart, VideoPlan
from telecine_server.errors import InvalidRequest, naming_media
from telecine_server.inputs.context_budget import (
    lay_out_video,
    processor_errors,
    settings_that_fit,
)
from telecine_server.inputs.media_store import MediaStore
from telecine_server.inputs.prompt import PromptBuilder, PromptDraft
from telecine_server.inputs.tokenizer import TooManyTokens
from telecine_server.models.adapter import ModelAdapter
from telecine_server.single_flight import Memo
from telecine_server.storage.media_file import MediaFile

_KEPT_INDEXES = 1024  # An hour at 30 frames a second takes under 1 MB.
_KEPT_LAYOUTS = 64  # The longest take 3 MB.
_SHORT_ANSWER = 16  # Advice leaves room for this many tokens, or for max_tokens if that is given.


class RequestPlan(NamedTuple):
    media: list[MediaPlan]
    draft: PromptDraft  # Its length bounds the prompt's.


class RequestPlanner:
    """Works out a request's frames, layouts and prompt length before anything is decoded."""

    def __init__(
        self,
        model: ModelAdapter,
        store: MediaStore,
        reader: MediaReader,
        prompts: PromptBuilder,
        max_model_len: int,
    ) -> None:
        self._model, self._store, self._reader = model, store, reader
        self._prompts, self._max_model_len = prompts, max_model_len
        self._indexes = Memo[FrameIndex](_KEPT_INDEXES)
        self._images = Memo[MediaLayout](_KEPT_LAYOUTS)
        self._videos = Memo[tuple[MediaLayout, VideoPlan]](_KEPT_LAYOUTS)

    @asynccontextmanager
    async def plan(self, request: Request, min_answer_tokens: int) -> AsyncIterator[RequestPlan]:
        """Keeps the request's files from eviction until the block ends."""
        parts = request.media_parts
        async with AsyncExitStack() as files:
            media: list[MediaPlan] = []
            num_tokens = 0
            for position, part in enumerate(parts):
                if num_tokens >= self._max_model_len:  # Stop early, as there may be many more.
                    raise self._too_long(f"over {num_tokens}", request, [])
                with naming_media(position, len(parts)):
                    media.append(await files.enter_async_context(self.plan_media(part)))
                num_tokens += media[-1].layout.num_tokens
            if num_tokens >= self._max_model_len:
                raise await asyncio.to_thread(self._too_long, f"over {num_tokens}", request, media)

            layouts = [each.layout for each in media]
            draft = await asyncio.to_thread(self._draft, request, layouts)
            if draft.length + min_answer_tokens > self._max_model_len:
                raise await asyncio.to_thread(self._too_long, str(draft.length), request, media)
            self._prompts.check_thinking(draft)
            yield RequestPlan(media, draft)

    @asynccontextmanager
    async def plan_media(self, part: MediaPart) -> AsyncIterator[MediaPlan]:
        """Keeps the file from eviction until the block ends."""
        async with self._store.open(part.source) as file:
            if isinstance(part, VideoPart):
                key = file.id, part.sampling
                layout, video = await self._videos.get(
                    key, lambda: self._plan_video(file, part.sampling)
                )
                yield MediaPlan(file, layout, video)
            else:
                layout = await self._images.get(file.id, lambda: self._plan_image(file))
                yield MediaPlan(file, layout)

    async def _plan_image(self, file: MediaFile) -> MediaLayout:
        width, height = await file.if_unchanged(self._reader.image_size(file.path))
        with processor_errors():
            return await asyncio.to_thread(self._model.planner.image_layout, width, height)

    async def _plan_video(
        self, file: MediaFile, sampling: FrameSampling
    ) -> tuple[MediaLayout, VideoPlan]:
        index = await self._indexes.get(
            file.id, lambda: file.if_unchanged(self._reader.index(file.path))
        )
        return await asyncio.to_thread(plan_video, self._model, self._reader, index, sampling)

    def _draft(self, request: Request, layouts: Sequence[MediaLayout]) -> PromptDraft:
        try:
            return self._prompts.draft(request, layouts, self._max_model_len)
        except TooManyTokens as error:
            raise self._too_long(f"over {error.counted}", request, []) from None

    def _too_long(
        self, tokens: str, request: Request, media: Sequence[MediaPlan]
    ) -> InvalidRequest:
        if advice := self._advice(request, media):
            remedy = f"It would fit with {' or '.join(advice)}"
        else:
            remedy = "Use fewer frames or images, or less text"
        return InvalidRequest(
            f"the prompt is too long: it has {tokens} tokens, and the model's context holds "
            f"{self._max_model_len} with the answer. {remedy}"
        )

    def _advice(self, request: Request, media: Sequence[MediaPlan]) -> list[str]:
        """Returns settings for the largest item, if it is a video, that fit beside the rest."""
        largest = max(media, key=lambda plan: plan.layout.num_tokens, default=None)
        if not largest or not largest.video:
            return []
        as_images = min(largest.layout.as_images, 1)
        blank = replace(largest.layout, text="", token_counts={}, as_images=as_images)
        layouts = [blank if plan is largest else plan.layout for plan in media]
        rest = self._draft(request, layouts).length
        answer = min(request.max_tokens or _SHORT_ANSWER, self._max_model_len // 4)
        budget = self._max_model_len - rest - max(answer, 2)
        return settings_that_fit(self._model, largest.video, budget)


def plan_video(
    model: ModelAdapter, reader: MediaReader, index: FrameIndex, sampling: FrameSampling
) -> tuple[MediaLayout, VideoPlan]:
    indices, layout = lay_out_video(model, index, sampling)
    frames = plan_frames(index, indices, sampling)
    return layout, VideoPlan(index, sampling, frames, reader.plan_decode(index.track))
