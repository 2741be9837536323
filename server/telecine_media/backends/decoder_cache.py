"""Keeps idle decoders for reuse, within a limit that the busy ones count towards."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar


class Cached(Protocol):
    """A decoder that the cache can hold."""

    @property
    def cost(self) -> int:
        """Bytes of device memory for a hardware decoder, and otherwise 1."""

    def close(self) -> None: ...


T = TypeVar("T", bound=Cached)


class DecoderCache:
    """An LRU cache of open decoders, shared by the threads of one worker."""

    def __init__(self, limit: int) -> None:
        self._limit, self._busy = limit, 0
        self._idle: list[tuple[Hashable, Any]] = []
        self._lock = threading.Lock()

    @contextmanager
    def use(
        self, key: Hashable, make: Callable[[], T], new_cost: int, scratch: int = 0
    ) -> Iterator[T]:
        """Lends an idle decoder with this key, or a new one that costs at most `new_cost`.

        It costs `scratch` more while in use. One that fails is closed, since its state is unknown.
        """
        with self._lock:
            found = next((entry for entry in reversed(self._idle) if entry[0] == key), None)
            if found:
                self._idle.remove(found)
            cost = scratch + (found[1].cost if found else new_cost)
            self._make_room(cost)
            self._busy += cost
        decoder, failed = None, False
        try:
            decoder = found[1] if found else make()
            yield decoder
        except Exception:
            failed = True
            if decoder:
                decoder.close()
            raise
        finally:
            with self._lock:
                self._busy -= cost
                if decoder and not failed:
                    self._idle.append((key, decoder))

    def _make_room(self, cost: int) -> None:
        room = self._limit - self._busy - cost
        while self._idle and sum(decoder.cost for _, decoder in self._idle) > room:
            self._idle[0][1].close()
            del self._idle[0]
