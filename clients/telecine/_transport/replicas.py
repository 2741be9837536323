"""The servers of one model: finds them, checks that they agree, and watches for lost ones."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Generic, Protocol, TypeVar

from blake3 import blake3

from telecine._transport.channel import TLS_SCHEME
from telecine.errors import RequestError, Unreached
from telecine.types import ServerInfo

log = logging.getLogger(__name__)

_PRIME = 2**61 - 1
_PAUSE_SECONDS = 1
_MOST_LOSSES = 3  # A request that keeps taking servers down is given up.


class Server(Protocol):
    address: str

    async def info(self) -> ServerInfo: ...


S = TypeVar("S", bound=Server)


def home(key: str, names: Iterable[str]) -> str:
    """Rendezvous hashing: when a replica leaves or joins, only its own keys move."""
    number = _number(key)
    return max(names, key=lambda name: number * _number(name) % _PRIME)


@lru_cache(4096)
def _number(text: str) -> int:
    return int.from_bytes(blake3(text.encode(errors="replace")).digest(8))


class Replicas(Generic[S]):
    info: ServerInfo

    def __init__(
        self,
        addresses: Sequence[str],
        connect: Callable[[str, str], S],
        patience: float,
        can_return: bool = True,
    ) -> None:
        """`connect` takes an address, and the one that the user named for it."""
        self.named = {address: connect(address, address) for address in addresses}
        self._connect, self._patience, self._can_return = connect, patience, can_return
        self.live: dict[str, S] = {}  # By a name that outlasts restarts.
        self._listeners: set[Callable[[], None]] = set()
        self._names: dict[str, list[str]] = {}  # By the address that lists them.
        self._watching: dict[str, asyncio.Task[None]] = {}
        self._meeting, self._news = asyncio.Lock(), asyncio.Event()
        self._unlike: RequestError | None = None
        self._has_met = False

    @property
    def are_several(self) -> bool:
        return len(self.named) > 1 or len(self.info.replicas) > 1

    @contextmanager
    def telling(self, listener: Callable[[], None]) -> Iterator[None]:
        """Calls the listener whenever a replica comes or goes."""
        self._listeners.add(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    async def ready(self) -> None:
        """Returns once one is live. A server that has never answered is not waited for."""
        if self._has_met and self.live:
            return
        if not (self._has_met and self._patience):
            async with self._meeting:
                if not (self._has_met and self.live):
                    await self._meet()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                while not (self.live or self._unlike):
                    self._news.clear()
                    await self._news.wait()
        if not self.live:
            late = f"did not come back within {self._patience:g} s"
            cause = late if self._patience else "has no replica that is ready"
            raise self._unlike or RequestError(
                "UNAVAILABLE", f"the server at {', '.join(self.named)} {cause}"
            )

    def survive(self, error: RequestError, name: str, losses: int) -> int:
        """Raises the error, unless the request can be sent again. Returns its losses so far."""
        if error.code != "UNAVAILABLE":
            raise error
        was_live = self.live.pop(name, None)
        self._tell()
        for address, names in self._names.items():
            if name in names:
                self._watch(address)
        if not isinstance(error, Unreached):
            losses += 1
            if losses > _MOST_LOSSES or not (self.live or self._patience):
                raise error
        if was_live and self.live:
            log.warning("lost %s, whose work moves to the others", name)
        elif was_live and self._patience:
            log.warning("waiting up to %g s for the server at %s", self._patience, was_live.address)
        return losses

    def close(self) -> None:
        for task in self._watching.values():
            task.cancel()
        self._watching.clear()

    async def _meet(self) -> None:
        self.close()
        self._has_met, self.live, self._unlike = False, {}, None
        infos = await asyncio.gather(*(server.info() for server in self.named.values()))
        self.info = infos[0]
        for address, info in zip(self.named, infos, strict=True):
            # Not among one address's replicas, where it follows each GPU's free memory.
            if info.max_model_len != self.info.max_model_len:
                self._unlike = self._differing(
                    address, self.info.difference(info) or "max_model_len"
                )
        faults = [
            fault
            for faults in await asyncio.gather(*map(self._look, self.named, infos))
            for fault in faults
        ]
        if self._unlike or (faults and not self.live):
            raise self._unlike or faults[0]
        self._has_met = True
        for fault in faults:
            log.warning("a replica is left out until it answers: %s", fault)
        for address in self.named:
            self._watch(address)

    async def _look(self, named: str, info: ServerInfo) -> list[RequestError]:
        """Adds the address's replicas that answer. Returns what kept the others from it."""
        if not info.replicas:
            self._names[named] = [named]
            self._admit(named, self.named[named], info)
            return []
        prefix = f"{named} " * (len(self.named) > 1)
        listed = {f"{prefix}replica {n}": address for n, address in enumerate(info.replicas)}
        self._names[named] = list(listed)

        async def greet(name: str) -> RequestError | None:
            try:
                replica = self._connect(_beside(named, listed[name]), named)
                self._admit(name, replica, await replica.info())
            except RequestError as error:
                return error
            return None

        new = [name for name, address in listed.items() if address and name not in self.live]
        return [fault for fault in await asyncio.gather(*map(greet, new)) if fault]

    def _admit(self, name: str, server: S, info: ServerInfo) -> None:
        unlike = self.info.difference(info)
        if not unlike:
            self.live[name], self._unlike = server, None if self._has_met else self._unlike
        elif self._has_met:
            cause = f"the server at {server.address} came back with another {unlike}"
            if self.live and not self._unlike:
                log.warning("%s, and is left out", cause)
            self._unlike = RequestError("UNAVAILABLE", cause)
        else:
            self._unlike = self._differing(server.address, unlike)
        self._tell()

    def _differing(self, address: str, field: str) -> RequestError:
        first = next(iter(self.named))
        return RequestError("UNAVAILABLE", f"{address} and {first} differ in {field}")

    def _watch(self, named: str) -> None:
        async def until_whole() -> None:
            while not all(name in self.live for name in self._names[named]):
                await asyncio.sleep(_PAUSE_SECONDS)  # A dying server may still answer.
                with suppress(RequestError):
                    await self._look(named, await self.named[named].info())

        if self._can_return and (named not in self._watching or self._watching[named].done()):
            self._watching[named] = asyncio.create_task(until_whole())

    def _tell(self) -> None:
        self._news.set()
        for listener in self._listeners:
            listener()


def _beside(named: str, listed: str) -> str:
    """A listed address, with the named one's TLS, and its host if it gives none."""
    if listed.startswith(":"):
        host, _, port = named.rpartition(":")
        return (host if port.isdecimal() else named) + listed
    return TLS_SCHEME * named.startswith(TLS_SCHEME) + listed
