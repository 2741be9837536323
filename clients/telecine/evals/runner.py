"""Puts a benchmark's questions to the servers, keeping each of them busy."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from telecine.answer import Answer, ServerInfo
from telecine.async_client import AsyncClient
from telecine.errors import RequestError, TelecineError
from telecine.evals.progress import ProgressBar
from telecine.evals.run_folder import Record, RunFolder
from telecine.query import Query

Answerer = Callable[[Query], Awaitable[Answer]]


@dataclass(frozen=True)
class Item:
    id: str
    # May ask the server for a frame plan. A TelecineError fails this item alone.
    make_query: Callable[[AsyncClient], Awaitable[Query]]


@dataclass(frozen=True)
class Group:
    """The questions on one video. They go together, to share its decode, encode and prefill."""

    id: str
    size_bytes: int
    items: Sequence[Item]


async def common_info(clients: Sequence[AsyncClient]) -> ServerInfo:
    first, *others = [await client.info() for client in clients]
    for client, other in zip(clients[1:], others, strict=True):
        for name in "model_digest", "dtype", "vision_dtype", "max_model_len":
            if getattr(other, name) != getattr(first, name):
                raise TelecineError(f"{client.address} and {clients[0].address} differ in {name}")
    return first


def interleave(groups: Sequence[Group]) -> list[Group]:
    """Largest and smallest by turns.

    The model then has short videos to work on while long ones upload and decode, and the run does
    not end waiting on one long video.
    """
    ranked = deque(sorted(groups, key=lambda group: group.size_bytes))
    return [ranked.pop() if turn % 2 else ranked.popleft() for turn in range(len(ranked))]


async def run(
    clients: Sequence[AsyncClient], groups: Sequence[Group], folder: RunFolder, groups_at_once: int
) -> None:
    """Record a result for every item that the folder has no answer to."""
    pending = [
        replace(group, items=items)
        for group in groups
        if (items := [item for item in group.items if not folder.is_answered(item.id)])
    ]
    waiting = deque(interleave(pending))
    started = time.perf_counter()

    async def ask(client: AsyncClient, answer: Answerer, group: Group, item: Item) -> None:
        asked, outcome, failure = time.perf_counter(), None, None
        try:
            outcome = await answer(await item.make_query(client))
        except TelecineError as error:
            if isinstance(error, RequestError) and error.code == "UNAVAILABLE":
                raise TelecineError(f"{error}. Run the same command again to resume") from error
            failure = str(error)
        now = time.perf_counter()
        record = Record(
            id=item.id,
            group=group.id,
            answer=outcome,
            error=failure,
            latency_seconds=now - asked,
            sitting=folder.sitting,
            elapsed_seconds=now - started,
        )
        folder.add(record)
        progress.advance()

    async def lane(client: AsyncClient, answer: Answerer) -> None:
        while waiting:
            group = waiting.popleft()
            async with asyncio.TaskGroup() as questions:
                for item in group.items:
                    questions.create_task(ask(client, answer, group, item))

    total = sum(len(group.items) for group in groups)
    done = total - sum(len(group.items) for group in pending)
    with ExitStack() as stack:
        progress = stack.enter_context(ProgressBar(done, total))
        servers = [(client, stack.enter_context(client.batch())) for client in clients]
        try:
            async with asyncio.TaskGroup() as lanes:
                for client, answer in servers * groups_at_once:
                    lanes.create_task(lane(client, answer))
        except* (TelecineError, OSError) as errors:
            error: BaseException = errors
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise error from None
