"""The places where visual tokens are kept, each within its own byte budget."""

import asyncio
import logging
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError

from telecine_server import metrics
from telecine_server.cache.entry_file import (
    FORMAT_VERSION,
    DamagedEntry,
    read_entry,
    write_entry,
)
from telecine_server.cache.evicted import EvictionHistory
from telecine_server.storage.budget import Budget
from telecine_server.storage.folder import Folder

log = logging.getLogger(__name__)

_HEADER_BYTES = 256


class Tier(ABC):
    """One level of the visual-token cache."""

    def __init__(self, name: str, budget: Budget) -> None:
        self.name, self.budget = name, budget
        metrics.CACHE_BYTES.labels(name).set_function(lambda: budget.used)
        metrics.CACHE_HITS.labels(name)
        self._evictions = metrics.CACHE_EVICTIONS.labels(name)

    @abstractmethod
    async def get(self, key: str) -> torch.Tensor | None: ...

    @abstractmethod
    async def put(self, key: str, tokens: torch.Tensor) -> None:
        """Stores the tokens if they fit.

        Do not cancel it: that would remove a draft file while a thread is still writing it.
        """


class MemoryTier(Tier):
    """Keeps tensors in host memory or on the GPU."""

    def __init__(self, name: str, device: torch.device, limit: int) -> None:
        super().__init__(name, Budget(limit, self._evict))
        self._device = device
        self._entries: dict[str, torch.Tensor] = {}

    async def get(self, key: str) -> torch.Tensor | None:
        return self._entries.get(key)

    async def put(self, key: str, tokens: torch.Tensor) -> None:
        if tokens.nbytes <= self.budget.limit:
            with suppress(torch.OutOfMemoryError):
                if tokens.device.type != self._device.type:
                    tokens = await asyncio.to_thread(lambda: tokens.to(self._device))
                if self.budget.admit(key, tokens.nbytes):
                    self._entries[key] = tokens

    def _evict(self, key: str) -> None:
        del self._entries[key]
        self._evictions.inc()


class DiskTier(Tier):
    """Keeps each entry as a safetensors file, named by its key and carrying a checksum."""

    def __init__(self, cache_dir: Path, limit: int) -> None:
        path = cache_dir / f"tokens-v{FORMAT_VERSION}"
        self._history = EvictionHistory(cache_dir / "evicted-v1")
        self._evictions = metrics.CACHE_EVICTIONS.labels("disk")
        self._folder = Folder(path, limit, self._note_eviction)
        super().__init__("disk", self._folder.budget)

    async def get(self, key: str) -> torch.Tensor | None:
        if not self.budget.limit:
            return None
        try:
            path = self._folder.find(key)
            return await asyncio.to_thread(read_entry, path, key) if path else None
        except FileNotFoundError:
            pass  # Another server has just evicted it.
        except OSError as error:
            log.warning("the cache entry %s cannot be read: %s", key, error.strerror)
        except DamagedEntry as error:
            log.warning("dropping the damaged cache entry %s: %s", key, error)
            self._folder.remove(key)
        return None

    async def put(self, key: str, tokens: torch.Tensor) -> None:
        size = tokens.nbytes + _HEADER_BYTES
        if size > self.budget.limit:
            return
        try:
            oldest = self._folder.next_victim_last_use(size)
            if oldest is not None and not self._history.may_replace(key, oldest):
                return
            with self._folder.draft() as draft:
                await asyncio.to_thread(write_entry, draft, key, tokens)
                if self._folder.publish(draft, key):
                    self._history.forget(key)
        except (OSError, SafetensorError) as error:
            self._folder.warn_cannot_write(error)

    def _note_eviction(self, key: str, last_use_ns: int) -> None:
        self._evictions.inc()
        self._history.remember(key, last_use_ns)
