"""The interface of an engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Sequence, Set
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from telecine_server.core import MediaLayout, Modality, SamplingParams
from telecine_server.scheduler import Demand
from telecine_server.timing import Stopwatch


@dataclass(frozen=True)
class MultiModalItem:
    """One modality of an image or video in a prompt."""

    modality: Modality
    key: str  # Equal keys mean equal data, which lets an engine share their prefill.
    # Embeddings, [tokens, width]. On the general route, frames: [count, height, width, 3].
    data: torch.Tensor
    layout: MediaLayout
    # Where in the prompt each embedding goes, ascending. None on the general route.
    positions: NDArray[np.intp] | None


@dataclass(frozen=True)
class EngineRequest:
    """A finished prompt, and what to generate or score after it."""

    token_ids: list[int]
    mm_items: Sequence[MultiModalItem]
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    # Each step reports its token's log-probability and at least this many likeliest tokens'.
    logprobs: int | None = None
    # Tokens whose log-probabilities each step reports.
    scored_tokens: Sequence[int] = ()
    # Whether to pick among the scored tokens alone. Their log-probabilities are then right only up
    # to a shared constant, so an engine need not compute the rest of the vocabulary.
    only_scored: bool = False
    # Whether the steps after the first may come in bursts, because no one waits for each of them.
    in_bursts: bool = False
    # A prefill is shared only among requests with the same salt.
    cache_salt: str = field(default="", repr=False)

    # Set by `Engine.prepare`: the items in the engine's own form, and the room that it needs.
    engine_items: Sequence[Any] = ()
    kv_demand: Demand = field(default_factory=Demand.one_slot)
    # Set by `Engine.share_prefix`: the prompt tokens that were cached before its own prefill.
    cached_before: float = math.inf


@dataclass(frozen=True)
class Step:
    """One generated token."""

    token_id: int
    sampler: str
    cached_prompt_tokens: int = 0
    logprobs: dict[int, float] = field(default_factory=dict)
    stopped: bool = False  # The model ended its turn.


class Engine(ABC):
    """Runs the language model. The pipeline calls `prepare`, `share_prefix` and `generate`."""

    name: ClassVar[str]
    max_model_len: int
    # These may differ from the model's own, where the engine cannot run it as it is.
    dtype: torch.dtype
    modalities: Set[str]
    # In the units of `EngineRequest.kv_demand`. By default, one request runs at a time.
    kv_cache_capacity: int = 1

    async def prepare(self, request: EngineRequest, stopwatch: Stopwatch) -> EngineRequest:
        """Hands over the embeddings. The engine can read them while the result is referenced."""
        return request

    @asynccontextmanager
    async def share_prefix(
        self, request: EngineRequest, stopwatch: Stopwatch
    ) -> AsyncIterator[EngineRequest]:
        """Does any work that is needed for a video's questions to share its prefill."""
        yield request

    @abstractmethod
    def generate(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        """Yields the answer's tokens. Closing the generator frees the request's work."""

    async def warm_up(self) -> None:
        """Pays for lazy imports and compilation now, and not in the first user's request."""
        request = EngineRequest([0] * min(8, self.max_model_len - 1), (), max_tokens=1)
        every_option = SamplingParams(
            temperature=0.7,
            top_k=20,
            top_p=0.8,
            min_p=0.1,
            presence_penalty=1.5,
            repetition_penalty=1.1,
        )
        for each in (
            replace(request, scored_tokens=[0, 1], only_scored=True),
            replace(request, scored_tokens=[0, 1]),
            replace(request, sampling=every_option, logprobs=1),
        ):
            async for _ in self.generate(each):
                pass

    @property
    def alive(self) -> bool:
        return True

    @property
    @abstractmethod
    def progress(self) -> int:
        """A count that changes while the engine works, even within a long prefill or compile."""

    @abstractmethod
    async def ping(self) -> None:
        """Returns once the engine has handled all that it was sent before."""

    @abstractmethod
    def close(self) -> None: ...
