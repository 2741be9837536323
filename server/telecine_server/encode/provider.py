"""Gets a planned file's embeddings: from the cache, and only otherwise by decoding and encoding."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple

import torch

from telecine_media.reader import MediaReader
from telecine_server.cache.visual_cache import VisualCache
from telecine_server.core import MediaLayout, MediaPlan, MediaReceipt, Modality
from telecine_server.encode.base import Encoder
from telecine_server.scheduler import Scheduler
from telecine_server.timing import Stopwatch


class EncoderInput(NamedTuple):
    """One modality of a planned file, which is one entry in the cache."""

    modality: Modality
    key: str
    nbytes: int


class Embeddings(NamedTuple):
    key: str  # Equal keys mean equal data.
    data: torch.Tensor  # [tokens, width], or on the general route [frames, height, width, 3].


class EncodedMedia(NamedTuple):
    """An image or video as it goes into the prompt."""

    layout: MediaLayout
    embeddings: Mapping[Modality, Embeddings]
    receipt: MediaReceipt


class EmbeddingProvider:
    """Puts the cache in front of the decoders and of each modality's encoder."""

    def __init__(
        self,
        encoders: Mapping[Modality, Encoder],
        reader: MediaReader,
        cache: VisualCache,
        scheduler: Scheduler,
    ) -> None:
        self._encoders, self._reader = encoders, reader
        self._cache, self._scheduler = cache, scheduler

    def encoder_inputs(self, plan: MediaPlan) -> list[EncoderInput]:
        inputs = []
        for modality in plan.layout.token_counts:
            encoder = self._encoders[modality]
            inputs.append(EncoderInput(modality, encoder.cache_key(plan), encoder.nbytes(plan)))
        return inputs

    @asynccontextmanager
    async def pin(
        self, plan: MediaPlan, inputs: Sequence[EncoderInput], stopwatch: Stopwatch
    ) -> AsyncIterator[EncodedMedia]:
        """Keeps the file's embeddings in the cache until the block ends."""
        decoders: dict[Modality, str] = {}

        async def encode(modality: Modality) -> torch.Tensor:
            async with self._scheduler.reserve_decode_slot(plan.layout.kind, stopwatch):
                encoding = self._encoders[modality].encode(plan, self._reader, stopwatch)
                data, decoders[modality] = await plan.file.if_unchanged(encoding)
            return data

        async with AsyncExitStack() as pins:
            embeddings, sources = {}, {}
            for modality, key, _ in inputs:
                pinned = self._cache.pin(key, partial(encode, modality), stopwatch)
                data, sources[modality] = await pins.enter_async_context(pinned)
                embeddings[modality] = Embeddings(key, data)
            visual = plan.layout.kind
            receipt = MediaReceipt(
                media_id=plan.file.id,
                plan=plan.video.frames if plan.video else None,
                visual_tokens=plan.layout.token_counts[visual],
                visual_cache=sources[visual],
                decoder=decoders.get(visual, ""),
            )
            yield EncodedMedia(plan.layout, embeddings, receipt)
