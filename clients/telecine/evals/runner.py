"""Puts a benchmark's questions to the servers, keeping each of them busy."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from telecine.errors import RequestError, TelecineError
from telecine.evals.models.model import Answerer, Model
from telecine.evals.progress import ProgressBar
from telecine.evals.run_folder import Record, RunFolder, RunStopped
from telecine.evals.sitting import SittingClock
from telecine.query import Image, Query, Video

_KEPT_PROMPT_CHARACTERS = 2000


@dataclass(frozen=True)
class Item:
    id: str
    # May ask the model for a frame plan. A TelecineError fails this item alone.
    make_query: Callable[[Model], Awaitable[Query]]

    @classmethod
    def asking(cls, item_id: str, build: Callable[[], Query]) -> "Item":
        """For a query that needs nothing from the model."""

        async def make_query(model: Model) -> Query:
            return build()

        return cls(item_id, make_query)


@dataclass(frozen=True)
class Group:
    """The questions on one video or image. They go together, to share its encode and prefill."""

    id: str
    size_bytes: int
    items: Sequence[Item]
    shown: Image | Video | None = None  # What the report shows beside them.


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
    models: Sequence[Model],
    groups: Sequence[Group],
    folder: RunFolder,
    groups_at_once: int,
    label: str = "questions",
) -> None:
    """Record a result for every item that the folder has no answer to."""
    if not (waiting := deque(interleave(unanswered(groups, folder)))):
        return

    async def ask(model: Model, answer: Answerer, group: Group, item: Item) -> None:
        asked, prompt, outcome, failure = time.perf_counter(), "", None, None
        try:
            query = await item.make_query(model)
            prompt = _prompt_text(query)
            outcome = await answer(query)
        except RunStopped:
            raise
        except TelecineError as error:
            if isinstance(error, RequestError) and error.ends_run:
                raise RunStopped(f"{error}. Run the same command again to resume") from error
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
        )
        folder.add(record)
        progress.advance()

    async def lane(model: Model, answer: Answerer) -> None:
        while waiting:
            group = waiting.popleft()
            async with asyncio.TaskGroup() as questions:
                for item in group.items:
                    questions.create_task(ask(model, answer, group, item))

    total = sum(len(group.items) for group in groups)
    done = total - sum(len(group.items) for group in waiting)
    with ExitStack() as stack:
        progress = stack.enter_context(ProgressBar(done, total, label))
        answerers = [(model, stack.enter_context(model.batch())) for model in models]
        async with SittingClock(folder, models, groups_at_once) as clock:
            with first_error():
                async with asyncio.TaskGroup() as lanes:
                    for model, answer in answerers * groups_at_once:
                        lanes.create_task(lane(model, answer))


@contextmanager
def first_error() -> Iterator[None]:
    """Of the errors that task groups gather, the user needs only the first."""
    try:
        yield
    except* (TelecineError, OSError) as errors:
        error: BaseException = errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None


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
