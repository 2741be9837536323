"""The interface of an engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from telecine_server.models.family import Layout
from telecine_server.timing import Stopwatch


@dataclass(frozen=True)
class VisualInput:
    key: str  # Equal keys mean equal data, which lets an engine share their prefill.
    layout: Layout
    # Visual tokens, [tokens, width]. On the general route, frames: [count, height, width, 3].
    data: torch.Tensor
    positions: NDArray[np.intp]  # Where in the prompt each token goes, ascending.


@dataclass(frozen=True)
class TokenSampling:
    """The protocol's Query documents these, and vLLM's SamplingParams takes them as they are."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None


@dataclass(frozen=True)
class EngineRequest:
    token_ids: list[int]
    visuals: Sequence[VisualInput]
    max_tokens: int
    sampling: TokenSampling = TokenSampling()
    # Each step reports its token's log-probability and at least this many likeliest tokens'.
    logprobs: int | None = None
    # Tokens whose log-probabilities each step reports.
    scored_tokens: Sequence[int] = ()
    # Whether to pick among the scored tokens alone. Their log-probabilities are then right only up
    # to a shared constant, so an engine need not compute the rest of the vocabulary.
    only_scored: bool = False
    # Whether no one is waiting for each step, so that after the first they may come in bursts.
    in_bursts: bool = False
    # Set by `Engine.prepared`: the visuals in the engine's own form, and how much of the prompt was
    # cached before any prefill that it did.
    items: Sequence[Any] = ()
    cached_before: float = math.inf


@dataclass(frozen=True)
class Step:
    token_id: int
    sampler: str
    cached_prompt_tokens: int = 0
    logprobs: dict[int, float] = field(default_factory=dict)
    stopped: bool = False  # The model ended its turn.


class Engine(ABC):
    name: ClassVar[str]
    max_model_len: int

    @asynccontextmanager
    async def prepared(
        self, request: EngineRequest, stopwatch: Stopwatch
    ) -> AsyncIterator[EngineRequest]:
        """Waits for room. Within the block, the request and its variations can be generated."""
        yield request

    @abstractmethod
    def generate(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        """Closing the generator frees the request's work."""

    async def warm_up(self) -> None:
        """Pay for lazy imports and compilation now, and not in the first user's request."""
        request = EngineRequest([0] * min(8, self.max_model_len - 1), (), max_tokens=1)
        for each in (
            replace(request, scored_tokens=[0, 1], only_scored=True),
            replace(request, scored_tokens=[0, 1]),
            replace(request, sampling=TokenSampling(0.7, 20, 0.8, 0.1, 1.5, 1.1), logprobs=1),
        ):
            async for _ in self.generate(each):
                pass

    @property
    def alive(self) -> bool:
        return True

    @abstractmethod
    def close(self) -> None: ...
