"""A thread for the vision tower, on which callers take turns a chunk at a time."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from telecine_media.turns import FairQueue, Turn


@dataclass(eq=False)
class _Chunk:
    run: Callable[[], None]
    turn: Turn = field(default_factory=Turn.current)
    done: Future[None] = field(default_factory=Future)


class TowerThread:
    """Runs chunks one at a time. One request's chunks run in the order in which they came."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "encoder")
        self._waiting, self._lock = FairQueue[_Chunk](), threading.Lock()

    def submit(self, run: Callable[[], None]) -> asyncio.Future[None]:
        """Queues a chunk. Cancelling the result drops it, unless it has started."""
        chunk = _Chunk(run)
        with self._lock:
            self._waiting.add(chunk)
        self._executor.submit(self._run_next)
        return asyncio.wrap_future(chunk.done)

    def _run_next(self) -> None:
        with self._lock:
            chunk = next(iter(self._waiting))
            self._waiting.take(chunk)
        if chunk.done.set_running_or_notify_cancel():
            try:
                chunk.run()
            except BaseException as error:
                chunk.done.set_exception(error)
            else:
                chunk.done.set_result(None)
