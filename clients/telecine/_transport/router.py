"""Sends work to replicas, and sends it again when one is lost."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache
from itertools import count
from typing import Protocol

from telecine._transport.replicas import Answerer, ReplicaSet, Server
from telecine._transport.scheduler import AffinityScheduler, Job, home
from telecine._transport.uploads import HASHED_AT_ONCE, FileHasher
from telecine.errors import RequestError, first_error
from telecine.types import Source

_LOCATE_BATCH_SIZE = 1024
_LOCATE_BATCH_SECONDS = 0.1  # One call asks a replica about all the files hashed in this time.


class Routable(Protocol):
    """Work that is routed by its file, or by its id if it has none."""

    @property
    def id(self) -> str: ...

    @property
    def source(self) -> Source | None: ...


class Router[S: Server]:
    """Routes the requests of the public client and of the evaluations to a model's replicas.

    Work goes to the home of its file, so that a video is uploaded, decoded and encoded once.
    `call` sends one request there at once. `run` knows all its work in advance, so it can also
    limit each replica's load and even it out. Both fail over by `ReplicaSet.on_failure`.
    """

    def __init__(self, replicas: ReplicaSet[S], hasher: FileHasher | None) -> None:
        """`hasher` is None for servers that keep no files, such as OpenAI-compatible endpoints."""
        self.replicas = replicas
        self.hasher = hasher
        self._round_robin = count()
        self._home = lru_cache(1024)(home)  # A video's questions usually come together.

    async def call[T](self, sources: Sequence[Source], request: Callable[[S], Awaitable[T]]) -> T:
        """Makes a request at the home of its first file. Requests with no file take turns."""
        key = await self._key(sources[0]) if sources else None
        failures = 0
        while True:
            await self.replicas.ready()
            live = tuple(self.replicas.live)
            if key is None:
                name = live[next(self._round_robin) % len(live)]
            else:
                name = self._home(key, live)
            try:
                return await request(self.replicas.live[name])
            except RequestError as error:
                failures = self.replicas.on_failure(error, name, failures)

    async def run[R: Routable](
        self,
        items: Sequence[R],
        work: Callable[[R, str, S], Awaitable[None]],
        at_once: int,
        work_stealing: bool = True,
    ) -> None:
        """Calls `work(item, replica's name, replica)` for each item, `at_once` on each replica.

        If the replica is lost, `work` is called again for that item, on another.
        """
        scheduler = AffinityScheduler[R](len(items), at_once, work_stealing)
        changed = asyncio.Event()

        async def add_jobs() -> None:
            with _stray_cancel_as_error():
                async for job in self._jobs(items):
                    scheduler.add(job)
                    changed.set()

        async def run_job(job: Job[R], name: str, server: S) -> None:
            try:
                with _stray_cancel_as_error():
                    await work(job.payload, name, server)
                scheduler.finish(name)
            except RequestError as error:
                job.failures = self.replicas.on_failure(error, name, job.failures)
                scheduler.requeue(name, job)
            changed.set()

        with self.replicas.subscribe(changed.set), first_error():
            async with asyncio.TaskGroup() as tasks:
                await self.replicas.ready()
                tasks.create_task(add_jobs())
                while scheduler.unfinished:
                    await self.replicas.ready()
                    changed.clear()
                    for name, job in scheduler.schedule(self.replicas.live):
                        tasks.create_task(run_job(job, name, self.replicas.live[name]))
                    await changed.wait()

    @contextmanager
    def batches(self) -> Iterator[Callable[[S], Answerer]]:
        """Yields a function that gives a replica's batch. Each is opened once, on first use."""
        with ExitStack() as stack:
            yield cache(lambda server: stack.enter_context(server.batch()))

    async def _key(self, source: Source) -> str | None:
        return await self.hasher.routing_key(source) if self.hasher else None

    async def _jobs[R: Routable](self, items: Sequence[R]) -> AsyncIterator[Job[R]]:
        """Yields each item's job once its file is hashed, so the first need not await the last."""
        if not (self.hasher and self.replicas.has_several):
            for item in items:
                yield Job(item, item.id)
            return
        unhashed = deque(items)
        hashed: list[Job[R]] = []

        async def hash_files() -> None:
            while unhashed:
                item, key = unhashed.popleft(), None
                if item.source is not None:
                    with suppress(RequestError):  # The work itself will report a bad file.
                        key = await self._key(item.source)
                hashed.append(Job(item, key or item.id))

        hashing = asyncio.gather(*(hash_files() for _ in range(HASHED_AT_ONCE)))
        try:
            while hashed or not hashing.done():
                await asyncio.wait([hashing], timeout=_LOCATE_BATCH_SECONDS)
                jobs = hashed[:_LOCATE_BATCH_SIZE]
                del hashed[:_LOCATE_BATCH_SIZE]
                await self._find_holders([job for job in jobs if job.key != job.payload.id])
                for job in jobs:
                    yield job
            await hashing
        finally:
            hashing.cancel()

    async def _find_holders[R](self, jobs: list[Job[R]]) -> None:
        """Asks every live replica which of the jobs' files it already has."""
        if not jobs:
            return
        keys = [job.key for job in jobs]

        async def locate(name: str, server: S) -> tuple[str, set[str]]:
            try:
                return name, await server.locate(keys)
            except RequestError:  # The answer is only a hint.
                return name, set()

        held = await asyncio.gather(*(locate(*replica) for replica in self.replicas.live.items()))
        for job in jobs:
            job.holders = {name for name, found in held if job.key in found}


@contextmanager
def _stray_cancel_as_error() -> Iterator[None]:
    """Raises a cancel that was not aimed at this task as an error, which a task group notices."""
    try:
        yield
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise RequestError("CANCELLED", "a call was cancelled while the run needed it") from None
