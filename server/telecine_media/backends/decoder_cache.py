"""Keeps idle decoders for reuse, within a limit that the busy ones count towards."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol


class Cached(Protocol):
    """A decoder that the cache can hold."""

    @property
    def cost(self) -> int:
        """Bytes of device memory for a hardware decoder, and otherwise its size in 4K videos."""

    def close(self) -> None: ...


class _Idle(NamedTuple):
    key: Hashable
    decoder: Any
    since: float


class DecoderCache:
    """An LRU cache of open decoders, shared by the threads of one worker."""

    def __init__(self, limit: int) -> None:
        self._limit, self._busy = limit, 0
        self._idle: list[_Idle] = []
        self._lock = threading.Lock()

    @property
    def is_empty(self) -> bool:
        return not (self._idle or self._busy)

    @contextmanager
    def use[T: Cached](
        self, key: Hashable, make: Callable[[], T], new_cost: int, scratch: int = 0
    ) -> Iterator[T]:
        """Lends an idle decoder with this key, or a new one that costs at most `new_cost`.

        It costs `scratch` more while in use. One that fails is closed, since its state is unknown.
        """
        with self._lock:
            found = next((entry for entry in reversed(self._idle) if entry.key == key), None)
            if found:
                self._idle.remove(found)
            cost = scratch + (found.decoder.cost if found else new_cost)
            self._make_room(cost)
            self._busy += cost
        decoder, failed = None, False
        try:
            decoder = found.decoder if found else make()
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
                    self._idle.append(_Idle(key, decoder, time.monotonic()))

    def close_idle(self, seconds: float) -> None:
        """Closes the decoders that have been idle for this long."""
        with self._lock:
            while self._idle and time.monotonic() - self._idle[0].since >= seconds:
                self._idle.pop(0).decoder.close()

    def keep_at_most(self, count: int) -> None:
        """Closes the idle decoders beyond this many."""
        with self._lock:
            while len(self._idle) > count:
                self._idle.pop(0).decoder.close()

    def _make_room(self, cost: int) -> None:
        room = self._limit - self._busy - cost
        while self._idle and sum(entry.decoder.cost for entry in self._idle) > room:
            self._idle[0].decoder.close()
            del self._idle[0]
