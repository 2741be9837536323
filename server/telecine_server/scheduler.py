"""Lets queries into a bounded space a video at a time, with callers taking turns."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

# The connection that the running task works for.
CALLER = ContextVar("caller", default="")


@dataclass(eq=False)
class _Ticket:
    shared: int
    own: int
    admitted: asyncio.Event = field(default_factory=asyncio.Event)


class Admission:
    """Queries with one key share some room, and each needs some of its own.

    Each caller's keys go in order of arrival, and callers go by turns. A query whose key is already
    in goes ahead of those waiting, since it costs little now and much later. That happens only
    `patience` times to the first in line, so that no one starves.
    """

    def __init__(self, capacity: int, patience: int = 256) -> None:
        self._capacity, self._patience = capacity, patience
        self._used = self._overtaken = 0
        self._inside: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, list[_Ticket]] = {}
        self._lines: dict[str, dict[Hashable, None]] = {}  # Each caller's keys. The next is first.
        self._line_of: dict[Hashable, str] = {}

    def turn(self) -> AbstractAsyncContextManager[None]:
        """One place, shared with no one."""
        return self.enter(object(), 1)

    @asynccontextmanager
    async def enter(self, key: Hashable, shared: int, own: int = 0) -> AsyncIterator[None]:
        """One that needs more than all the room gets in alone."""
        ticket = _Ticket(shared, own)
        if key in self._inside and self._overtaken < self._patience:
            self._overtaken += bool(self._waiting)
            self._admit(key, ticket)
        else:
            self._waiting.setdefault(key, []).append(ticket)
            self._lines.setdefault(self._line_of.setdefault(key, CALLER.get()), {})[key] = None
            self._advance()
        try:
            await ticket.admitted.wait()
            yield
        finally:
            self._leave(key, ticket)
            self._advance()

    def _admit(self, key: Hashable, ticket: _Ticket) -> None:
        self._used += ticket.own + (0 if key in self._inside else ticket.shared)
        self._inside[key] += 1
        ticket.admitted.set()

    def _leave(self, key: Hashable, ticket: _Ticket) -> None:
        if not ticket.admitted.is_set():
            self._waiting[key].remove(ticket)
            if not self._waiting[key]:
                self._stop_waiting(key)
            return
        self._inside[key] -= 1
        self._used -= ticket.own
        if not self._inside[key]:
            del self._inside[key]
            self._used -= ticket.shared

    def _stop_waiting(self, key: Hashable) -> None:
        """The caller's other keys go to the back."""
        caller = self._line_of.pop(key)
        line = self._lines.pop(caller)
        del self._waiting[key], line[key]
        if line:
            self._lines[caller] = line

    def _advance(self) -> None:
        while self._lines:
            key = next(iter(next(iter(self._lines.values()))))
            tickets = self._waiting[key]
            needed = tickets[0].shared + sum(ticket.own for ticket in tickets)
            if self._inside and key not in self._inside and self._used + needed > self._capacity:
                return
            self._stop_waiting(key)
            for ticket in tickets:
                self._admit(key, ticket)
            self._overtaken = 0
        self._overtaken = 0
