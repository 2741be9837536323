"""Puts a benchmark's questions to the servers, keeping each of them busy."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from telecine._transport.router import Router
from telecine.errors import RequestError, first_error
from telecine.evals.attempt import AttemptTimer
from telecine.evals.backends.model import Model
from telecine.evals.failures import CANCELLED, cause_of
from telecine.evals.group import Group, Item
from telecine.evals.hashes import InputHasher
from telecine.evals.progress import ProgressBar
from telecine.evals.store import Record, RunFolder, RunStopped
from telecine.types import Query

_MAX_PROMPT_CHARACTERS = 2000


def interleave(groups: Sequence[Group]) -> list[Group]:
    """Orders the groups so that the smallest and the largest alternate.

    The model then has short videos to work on while long ones upload and decode, and the run does
    not end waiting on one long video.
    """
    ranked = deque(sorted(groups, key=lambda group: group.size_bytes))
    return [ranked.pop() if turn % 2 else ranked.popleft() for turn in range(len(ranked))]


def unanswered(groups: Sequence[Group], folder: RunFolder) -> list[Group]:
    """Returns the groups that have unanswered items, each with only those items."""
    remaining = []
    for group in groups:
        items = [item for item in group.items if not folder.answer(item.id)]
        if items:
            remaining.append(replace(group, items=items))
    return remaining


async def run(
    router: Router[Model],
    groups: Sequence[Group],
    folder: RunFolder,
    groups_at_once: int,
    label: str = "questions",
) -> None:
    """Records an answer or an error for every item that the folder has no answer to, or raises."""
    waiting = interleave(unanswered(groups, folder))
    if not waiting:
        return
    recorded: set[str] = set()  # A group that moves to another replica skips these items.
    hasher = InputHasher(folder, router)

    def record(group: Group, item: Item, **fields: Any) -> None:
        fields |= {"sitting": timer.number, "elapsed_seconds": timer.elapsed}
        folder.add(Record(id=item.id, group=group.id, **fields))
        recorded.add(item.id)
        progress.advance()

    async def ask(replica: str, model: Model, group: Group, item: Item) -> None:
        started = time.perf_counter()
        fields: dict[str, Any] = {"replica": replica if router.replicas.has_several else ""}
        try:
            fields["inputs"] = await hasher.digests(item.inputs)
            query = await item.make_query(model)
            fields["prompt"] = prompt_text(query)
            fields["answer"] = await batch_of(model)(query)
        except (Exception, asyncio.CancelledError) as error:
            fields["error"] = cause_of(error)
            if isinstance(error, RequestError):
                fields["request_id"] = error.request_id
        record(group, item, latency_seconds=time.perf_counter() - started, **fields)

    async def ask_group(group: Group, replica: str, model: Model) -> None:
        with first_error():
            async with asyncio.TaskGroup() as questions:
                for item in group.items:
                    if item.id not in recorded:
                        questions.create_task(ask(replica, model, group, item))

    total = sum(len(group.items) for group in groups)
    done = total - sum(len(group.items) for group in waiting)
    with ProgressBar(done, total, label) as progress, router.batches() as batch_of:
        async with AttemptTimer(folder, router.replicas, groups_at_once) as timer:
            try:
                await router.run(waiting, ask_group, groups_at_once)
            except RequestError as error:
                raise RunStopped(f"{error}. Run the same command again to resume") from error
            for group in waiting:
                for item in group.items:
                    if item.id not in recorded:  # Its own task was cancelled.
                        record(group, item, latency_seconds=0, error=CANCELLED)


def prompt_text(query: Query) -> str:
    """Returns the prompt as a record keeps it: without its media, and with a long middle cut."""
    text = "\n\n".join(
        "\n".join(
            part if isinstance(part, str) else f"[{type(part).__name__.lower()}]"
            for part in message.parts
        )
        for message in query.messages
    )
    excess = len(text) - _MAX_PROMPT_CHARACTERS
    if excess <= 0:
        return text
    half = _MAX_PROMPT_CHARACTERS // 2
    return f"{text[:half]}\n[{excess} characters are not shown]\n{text[-half:]}"
