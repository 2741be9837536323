"""The places where visual tokens are kept, each within its own byte budget."""

import asyncio
import logging
from abc import ABC, abstractmethod
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from telecine_server import metrics
from telecine_server.models.checkpoint import digest
from telecine_server.storage.budget import Budget
from telecine_server.storage.folder import Folder

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Tier(ABC):
    def __init__(self, name: str, budget: Budget) -> None:
        self.name, self.budget = name, budget
        metrics.CACHE_BYTES.labels(name).set_function(lambda: budget.used)
        metrics.CACHE_HITS.labels(name)
        self._evictions = metrics.CACHE_EVICTIONS.labels(name)

    @abstractmethod
    async def get(self, key: str) -> torch.Tensor | None: ...

    @abstractmethod
    async def put(self, key: str, tokens: torch.Tensor) -> None:
        """Keep the tokens if they fit. The caller holds a pin on the key."""


class MemoryTier(Tier):
    def __init__(self, name: str, device: torch.device, limit: int) -> None:
        super().__init__(name, Budget(limit, self._evict))
        self._device = device
        self._entries: dict[str, torch.Tensor] = {}

    async def get(self, key: str) -> torch.Tensor | None:
        return self._entries.get(key)

    async def put(self, key: str, tokens: torch.Tensor) -> None:
        if tokens.nbytes <= self.budget.limit:
            moved = await asyncio.to_thread(lambda: tokens.to(self._device))
            if self.budget.admit(key, moved.nbytes):
                self._entries[key] = moved

    def _evict(self, key: str) -> None:
        del self._entries[key]
        self._evictions.inc()


class DiskTier(Tier):
    """One safetensors file for each entry, named by its key and carrying a checksum."""

    def __init__(self, cache_dir: Path, limit: int) -> None:
        path = cache_dir / f"tokens-v{FORMAT_VERSION}"
        self._folder = Folder(path, limit, metrics.CACHE_EVICTIONS.labels("disk").inc)
        super().__init__("disk", self._folder.budget)

    async def get(self, key: str) -> torch.Tensor | None:
        if not self.budget.limit:
            return None
        try:
            path = self._folder.find(key)
            return await asyncio.to_thread(_read, path, key) if path else None
        except (OSError, SafetensorError, ValueError) as error:
            log.warning("dropping the damaged cache entry %s: %s", key, error)
            self._folder.remove(key)
            return None

    async def put(self, key: str, tokens: torch.Tensor) -> None:
        if tokens.nbytes > self.budget.limit:
            return
        try:
            with self._folder.draft() as draft, draft.open("wb") as file:
                await asyncio.to_thread(lambda: file.write(_serialise(key, tokens.cpu())))
                file.flush()
                self._folder.publish(draft, key)
        except OSError as error:
            log.warning("visual tokens were not written to disk: %s", error)


def _header(key: str, tokens: torch.Tensor) -> dict[str, str]:
    checksum = digest(key, {"tokens": tokens})
    return {"format_version": str(FORMAT_VERSION), "checksum": checksum}


def _serialise(key: str, tokens: torch.Tensor) -> bytes:
    return save({"tokens": tokens}, _header(key, tokens))


def _read(path: Path, key: str) -> torch.Tensor:
    with safe_open(path, "pt") as file:
        # A copy, because the file is mapped and may be evicted or damaged later.
        tokens: torch.Tensor = file.get_tensor("tokens").clone()
        if file.metadata() != _header(key, tokens):
            raise ValueError("its checksum does not match")
    return tokens
