"""What a benchmark needs of a model, and how a user names one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from telecine._transport.replicas import Server
from telecine.types import FramePlan, Source, Video


class Model(Server, Protocol):
    """One replica of a model: a ServerConnection or an OpenAI-compatible Endpoint."""

    async def plan(self, video: Video) -> FramePlan: ...

    async def preview(
        self, source: Source, frame_indices: Sequence[int], max_side: int
    ) -> list[bytes]: ...


@dataclass(frozen=True)
class Target:
    """One model, at one or more addresses. The fields from `model` to `extra_body` are for URLs."""

    addresses: Sequence[str]
    at_once: int = 8
    model: str | None = None
    key_env: str | None = None
    requests_per_minute: float | None = None
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    option_prefix: str = ""  # Such as "judge-", so that a message can name --judge-model.
    reconnect_seconds: float = 0


def is_url(address: str) -> bool:
    return address.lower().startswith(("http://", "https://"))
