"""Puts a benchmark's questions to the servers, keeping each of them busy."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from telecine._transport.router import Router
from telecine.errors import RequestError, TelecineError, first_error
from telecine.evals.attempt import AttemptTimer
from telecine.evals.backends.model import Model
from telecine.evals.group import Group, Item
from telecine.evals.progress import ProgressBar
from telecine.evals.store import Record, RunFolder, RunStopped
from telecine.types import Query

_KEPT_PROMPT_CHARACTERS = 2000


def interleave(groups: Sequence[Group]) -> list[Group]:
    """Largest and smallest by turns.

    The model then has short videos to work on while long ones upload and decode, and the run does
    not end waiting on one long video.
    """
    ranked = deque(sorted(groups, key=lambda group: group.size_bytes))
    return [ranked.pop() if turn % 2 else ranked.popleft() for turn in range(len(ranked))]


def unanswered(groups: Sequence[Group], folder: RunFolder) -> list[Group]:
    return [
        replace(group, items=items)
        for group in groups
        if (items := [item for item in group.items if not folder.answer(item.id)])
    ]


async def run(
    router: Router[Model],
    groups: Sequence[Group],
    folder: RunFolder,
    groups_at_once: int,
    label: str = "questions",
) -> None:
    """Record a result for every item that the folder has no answer to."""
    if not (waiting := interleave(unanswered(groups, folder))):
        return

    async def ask(replica: str, model: Model, group: Group, item: Item) -> None:
        asked, prompt, outcome, failure = time.perf_counter(), "", None, None
        try:
            query = await item.make_query(model)
            prompt = _prompt_text(query)
            outcome = await batch_of(model)(query)
        except RunStopped:
            raise
        except TelecineError as error:
            if isinstance(error, RequestError) and error.ends_run:
                raise
            failure = str(error)
        record = Record(
            id=item.id,
            group=group.id,
            answer=outcome,
            error=failure,
            latency_seconds=time.perf_counter() - asked,
            sitting=clock.number,
            elapsed_seconds=clock.elapsed,
            prompt=prompt,
            replica=replica if router.replicas.has_several else "",
        )
        folder.add(record)
        recorded.add(item.id)
        progress.advance()

    async def ask_all(group: Group, replica: str, model: Model) -> None:
        with first_error():
            async with asyncio.TaskGroup() as questions:
                for item in group.items:
                    if item.id not in recorded:
                        questions.create_task(ask(replica, model, group, item))

    recorded: set[str] = set()
    total = sum(len(group.items) for group in groups)
    done = total - sum(len(group.items) for group in waiting)
    with ProgressBar(done, total, label) as progress, router.batches() as batch_of:
        async with AttemptTimer(folder, router.replicas, groups_at_once) as clock:
            try:
                await router.run(waiting, ask_all, groups_at_once)
            except RequestError as error:
                raise RunStopped(f"{error}. Run the same command again to resume") from error


def _prompt_text(query: Query) -> str:
    text = "\n\n".join(
        "\n".join(
            part if isinstance(part, str) else f"[{type(part).__name__.lower()}]"
            for part in message.parts
        )
        for message in query.messages
    )
    if (over := len(text) - _KEPT_PROMPT_CHARACTERS) <= 0:
        return text
    half = _KEPT_PROMPT_CHARACTERS // 2
    return f"{text[:half]}\n[{over} characters are not shown]\n{text[-half:]}"
