"""Decides which entries stay within a byte budget."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, KeysView
from contextlib import contextmanager


class Budget:
    """Counts entries' bytes, and evicts the least recently used that are not pinned.

    It is not thread-safe.
    """

    def __init__(self, limit: int, on_evict: Callable[[str], None]) -> None:
        self.limit = limit
        self.used = 0
        self._on_evict = on_evict
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._pins: Counter[str] = Counter()
        self._pinned_bytes = 0
        self._reserved_bytes = 0

    def has_room(self, size: int) -> bool:
        """Whether this much would fit once every entry that is not pinned was evicted."""
        return size + self._pinned_bytes + self._reserved_bytes <= self.limit

    def admit(self, key: str, size: int) -> bool:
        """Makes room for the entry and counts it, or returns False and evicts nothing."""
        if key in self._sizes:
            self.touch(key)
            return True
        if not self.has_room(size):
            return False
        self._evict_for(size)
        self._sizes[key] = size
        self.used += size
        if key in self._pins:
            self._pinned_bytes += size
        return True

    def reserve(self, total: int) -> bool:
        """Sets the room kept for what is not an entry yet, or returns False and evicts nothing."""
        more = total - self._reserved_bytes
        if not self.has_room(more):
            return False
        self._evict_for(more)
        self._reserved_bytes = total
        self.used += more
        return True

    def _evict_for(self, size: int) -> None:
        while (victim := self.next_victim(size)) is not None:
            self.forget(victim)
            self._on_evict(victim)

    def next_victim(self, size: int) -> str | None:
        """The entry to evict next to make this much room."""
        if self.used + size <= self.limit:
            return None
        return next((other for other in self._sizes if other not in self._pins), None)

    def keys(self) -> KeysView[str]:
        return self._sizes.keys()

    def touch(self, key: str) -> None:
        if key in self._sizes:
            self._sizes.move_to_end(key)

    def forget(self, key: str) -> None:
        size = self._sizes.pop(key, 0)
        self.used -= size
        if key in self._pins:
            self._pinned_bytes -= size

    def is_pinned(self, key: str) -> bool:
        return key in self._pins

    @contextmanager
    def pin(self, key: str) -> Iterator[None]:
        """Keeps the entry from eviction, whether it is here already or admitted meanwhile."""
        if key not in self._pins:
            self._pinned_bytes += self._sizes.get(key, 0)
        self._pins[key] += 1
        try:
            yield
        finally:
            self._pins[key] -= 1
            if not self._pins[key]:
                del self._pins[key]
                self._pinned_bytes -= self._sizes.get(key, 0)
