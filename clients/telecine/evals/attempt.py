"""Times one start of a run, and records what it ran on."""

import asyncio
import platform
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Self

from telecine._transport.replicas import ReplicaSet
from telecine.evals.backends.model import Model
from telecine.evals.store import Attempt, RunFolder
from telecine.types import ServerInfo
from telecine_media.host import usable_cores
from telecine_proto import __version__

_SAVE_EVERY_SECONDS = 1


class AttemptTimer:
    """Saves an attempt's elapsed time every second.

    An attempt that is killed has had videos encoded for questions that it never recorded. The next
    one finds them cached, so without that time the run would seem faster than it was.
    """

    def __init__(self, folder: RunFolder, replicas: ReplicaSet[Model], groups_at_once: int) -> None:
        self._folder, self._replicas, self.number = folder, replicas, folder.next_attempt()
        self._attempt = Attempt(
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            seconds=0,
            client={
                "telecine": __version__,
                "python": platform.python_version(),
                "platform": platform.platform(),
                "cores": str(usable_cores()),
            },
            servers=[],
            groups_at_once=groups_at_once,
        )

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    async def __aenter__(self) -> Self:
        await self._describe_servers()
        self._started = time.perf_counter()
        self._ticking = asyncio.create_task(self._tick())
        return self

    async def __aexit__(self, kind: object, *exception: object) -> None:
        self._ticking.cancel()
        self._save()
        if not kind:
            # An endpoint names the model's revision only in its answers.
            await self._describe_servers()
            self._folder.save_attempt(self.number, self._attempt)

    async def _describe_servers(self) -> None:
        asking = (model.info() for model in self._replicas.live.values())
        infos = await asyncio.gather(*asking, return_exceptions=True)
        found = [info for info in infos if isinstance(info, ServerInfo)]
        self._attempt.servers = max(found, self._attempt.servers, key=len)  # Lost ones count too.

    async def _tick(self) -> None:
        while True:
            with suppress(OSError):  # Writing the next answer will report it.
                self._save()
            await asyncio.sleep(_SAVE_EVERY_SECONDS)

    def _save(self) -> None:
        self._attempt.seconds = self.elapsed
        self._folder.save_attempt(self.number, self._attempt)
