"""A circuit breaker: stops a run whose endpoint fails every question, and no other run."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from contextvars import ContextVar

from telecine.errors import RequestError, TelecineError
from telecine.evals.store import RunStopped

# How many groups must fail, with no answer between them, for a run to stop.
FIRST_FAILURES, LATER_FAILURES = 3, 20

current_group: ContextVar[str] = ContextVar("current_group")
"""The id of the group whose question the running task asks."""


class FilteredError(RequestError):
    """A content filter refused a question or its answer, which says little about the others."""

    def __init__(self, message: str) -> None:
        super().__init__("PERMISSION_DENIED", message)


class CircuitBreaker:
    """Lets one question through at a time until one is answered, and then all of them.

    Failures are counted by group, since one bad video fails all its questions. A group that failed
    at an earlier start of the run is not counted, or the run could never get past it.
    """

    def __init__(self, has_old_answers: bool = False, old_failures: Collection[str] = ()) -> None:
        self.answers = 0
        self._has_old_answers, self._old_failures = has_old_answers, old_failures
        self._failed: set[str] = set()  # The groups that failed since the last answer.
        self._suspect: set[str] = set()  # Those of them that count, and that no filter explains.
        self._waiting = Counter[str]()
        self._in_flight = 0
        self._changed = asyncio.Event()
        self._stopped_by: TelecineError | None = None

    @asynccontextmanager
    async def asking(self, group: str) -> AsyncIterator[None]:
        """Waits for a question's turn. The block must raise unless the question is answered."""
        await self._turn(group)
        self._in_flight += 1
        try:
            yield
        except TelecineError as error:
            self._on_failure(group, error)
            if self._stopped_by:
                raise self._stopped_by from None
            raise
        else:
            self.answers += 1
            self._failed.clear()
            self._suspect.clear()
        finally:
            self._in_flight -= 1
            self._changed.set()

    async def _turn(self, group: str) -> None:
        self._waiting[group] += 1
        try:
            while not (self._stopped_by or self._may_go(group)):
                self._changed.clear()
                await self._changed.wait()
        finally:
            self._waiting[group] -= 1
            self._changed.set()
        if self._stopped_by:
            raise self._stopped_by

    def _may_go(self, group: str) -> bool:
        if self.answers or len(self._failed) >= LATER_FAILURES:
            return True
        untried = (+self._waiting).keys() - self._failed
        return not self._in_flight and (group in untried or not untried)

    def _on_failure(self, group: str, error: TelecineError) -> None:
        if isinstance(error, RunStopped) or (isinstance(error, RequestError) and error.ends_run):
            self._stopped_by = self._stopped_by or error
            return
        if not isinstance(error, RequestError):
            return  # A local file could not be read, and nothing was sent.
        self._failed.add(group)
        if group in self._old_failures or self._stopped_by:
            return
        if not isinstance(error, FilteredError):
            self._suspect.add(group)
        has_worked = self.answers or self._has_old_answers
        is_broken = not has_worked and len(self._suspect) >= FIRST_FAILURES
        if is_broken or len(self._failed.difference(self._old_failures)) >= LATER_FAILURES:
            self._stopped_by = RunStopped(
                f"stopped, since one question after another fails: {error}"
            )
