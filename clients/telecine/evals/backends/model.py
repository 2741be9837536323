"""What a benchmark needs of a model."""

from collections.abc import Sequence
from typing import Protocol

from telecine._transport.replicas import Server
from telecine.types import FramePlan, Source, Video


class Model(Server, Protocol):
    """One replica of a model: a ServerConnection or an OpenAI-compatible Endpoint."""

    async def plan(self, video: Video) -> FramePlan: ...

    async def preview(
        self, source: Source, frame_indices: Sequence[int], max_side: int
    ) -> list[bytes]: ...
