"""Hands groups of questions to the replicas, and moves a lost replica's to the others."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from telecine._transport.connection import Link
from telecine._transport.local_files import HASHED_AT_ONCE, LocalFiles
from telecine._transport.replicas import Replicas
from telecine.errors import RequestError, TelecineError
from telecine.evals.backends.model import Model
from telecine.evals.backlog import Backlog, Job
from telecine.evals.group import Group

Work = Callable[[Group, str, Model], Awaitable[None]]

_LOCATED_AT_ONCE = 1024
_GATHERING_SECONDS = 0.1  # Each replica is asked about all that was hashed in this time.


class Dispatcher:
    def __init__(self, replicas: Replicas[Model], files: LocalFiles | None) -> None:
        """Without `files`, as for endpoints, which keep none, groups go by their ids."""
        self.replicas, self._files = replicas, files

    async def run(
        self, groups: Sequence[Group], work: Work, at_once: int, rebalances: bool = True
    ) -> None:
        """`work` gets a group, and a replica's name and model. After a loss it is called again."""
        replicas, backlog = self.replicas, Backlog[Group](len(groups), at_once, rebalances)
        changed = asyncio.Event()

        async def take_in() -> None:
            async for job in self._jobs(groups):
                backlog.add(job)
                changed.set()

        async def do(job: Job[Group], name: str, model: Model) -> None:
            try:
                await work(job.work, name, model)
                backlog.finish(name)
            except RequestError as error:
                job.losses = replicas.survive(error, name, job.losses)
                backlog.put_back(name, job)
            changed.set()

        with replicas.telling(changed.set), first_error():
            async with asyncio.TaskGroup() as tasks:
                await replicas.ready()
                tasks.create_task(take_in())
                while backlog.unfinished:
                    await replicas.ready()
                    changed.clear()
                    for name, job in backlog.starts(replicas.live):
                        tasks.create_task(do(job, name, replicas.live[name]))
                    await changed.wait()

    async def _jobs(self, groups: Sequence[Group]) -> AsyncIterator[Job[Group]]:
        if not (self._files and self.replicas.are_several):
            for group in groups:
                yield Job(group, group.id)
            return
        waiting, hashed = deque(groups), list[Job[Group]]()

        async def hash_in_order(files: LocalFiles) -> None:
            while waiting:
                key = (group := waiting.popleft()).id
                with suppress(RequestError):  # Its questions will report it.
                    key = await files.key(group.shown.source) if group.shown else key
                hashed.append(Job(group, key))

        hashing = asyncio.gather(*(hash_in_order(self._files) for _ in range(HASHED_AT_ONCE)))
        try:
            while hashed or not hashing.done():
                await asyncio.wait([hashing], timeout=_GATHERING_SECONDS)
                jobs, hashed[:] = hashed[:_LOCATED_AT_ONCE], hashed[_LOCATED_AT_ONCE:]
                await self._locate([job for job in jobs if job.key != job.work.id])
                for job in jobs:
                    yield job
            await hashing
        finally:
            hashing.cancel()

    async def _locate(self, jobs: list[Job[Group]]) -> None:
        keys = [job.key for job in jobs]

        async def held_by(model: Model) -> set[str]:
            assert isinstance(model, Link)
            with suppress(RequestError):  # It is only a hint.
                return await model.locate(keys)
            return set()

        live = dict(self.replicas.live) if jobs else {}
        held = dict(zip(live, await asyncio.gather(*map(held_by, live.values())), strict=True))
        for job in jobs:
            job.holders = {name for name, found in held.items() if job.key in found}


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
