"""The servers of one model: finds them, checks that they agree, and watches for lost ones."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Protocol

from telecine.errors import CleartextError, NotSentError, RequestError
from telecine.types import TLS_SCHEME, Answer, Query, ServerInfo

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
_MAX_FAILURES = 3  # A request that keeps taking servers down is given up.

Answerer = Callable[[Query], Awaitable[Answer]]


class Server(Hashable, Protocol):
    """What routing needs of one replica."""

    address: str

    async def info(self) -> ServerInfo: ...

    async def locate(self, media_ids: Sequence[str]) -> set[str]:
        """Returns those of the files that the server has."""

    def batch(self) -> AbstractContextManager[Answerer]:
        """Gives a function that answers queries, and that many tasks may call at once."""


class ReplicaSet[S: Server]:
    """Tracks which of a model's replicas are live.

    A seed is an address that the user gave. It is either a replica itself, or lists replicas.
    A replica's name outlasts its restarts, so that its videos keep their home.
    """

    info: ServerInfo
    """The first seed's description, which every replica must agree with. `ready` sets it."""

    def __init__(
        self,
        addresses: Sequence[str],
        connect: Callable[[str, str], S],
        reconnect_seconds: float,
        allow_rejoin: bool = True,
    ) -> None:
        """`connect` takes a server's address, and the seed that led to it."""
        self.seeds = {address: connect(address, address) for address in addresses}
        self.live: dict[str, S] = {}  # By name.
        self._connect = connect
        self._reconnect_seconds = reconnect_seconds
        self._allow_rejoin = allow_rejoin
        self._names: dict[str, list[str]] = {}  # By seed, live or not.
        self._watchers: dict[str, asyncio.Task[None]] = {}  # By seed.
        self._subscribers: set[Callable[[], None]] = set()
        self._changed = asyncio.Event()
        self._connecting = asyncio.Lock()
        self._has_connected = False
        self._refusal: RequestError | None = None  # Why a replica may not be used.

    @property
    def has_several(self) -> bool:
        return len(self.seeds) > 1 or len(self.info.replicas) > 1

    @contextmanager
    def subscribe(self, on_change: Callable[[], None]) -> Iterator[None]:
        """Calls `on_change` whenever a replica joins or leaves, until the block ends."""
        self._subscribers.add(on_change)
        try:
            yield
        finally:
            self._subscribers.remove(on_change)

    async def ready(self) -> None:
        """Returns once a replica is live. A server that has never answered is not waited for."""
        if self._has_connected and self.live:
            return
        waits_for_rejoin = self._has_connected and self._reconnect_seconds > 0
        if not waits_for_rejoin:
            async with self._connecting:
                if not (self._has_connected and self.live):
                    await self._connect_all()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._reconnect_seconds):
                while not (self.live or self._refusal):
                    self._changed.clear()
                    await self._changed.wait()
        if self.live:
            return
        if self._refusal:
            raise self._refusal
        cause = "has no replica that is ready"
        if self._reconnect_seconds:
            cause = f"did not come back within {self._reconnect_seconds:g} s"
        raise RequestError("UNAVAILABLE", f"the server at {', '.join(self.seeds)} {cause}")

    def on_failure(self, error: RequestError, name: str, failures: int) -> int:
        """Handles a request's error on a replica: raises it, unless the request can be retried.

        `failures` is how many replicas the request had lost before. Returns the new count.
        """
        if error.code != "UNAVAILABLE":
            raise error
        lost = self.live.pop(name, None)
        self._notify()
        for seed, names in self._names.items():
            if name in names:
                self._watch(seed)
        if not isinstance(error, NotSentError):
            failures += 1
            if failures > _MAX_FAILURES or not (self.live or self._reconnect_seconds):
                raise error
        if lost and self.live:
            log.warning("lost %s, whose work moves to the others", name)
        elif lost and self._reconnect_seconds:
            log.warning(
                "waiting up to %g s for the server at %s", self._reconnect_seconds, lost.address
            )
        return failures

    def close(self) -> None:
        for watcher in self._watchers.values():
            watcher.cancel()
        self._watchers.clear()

    async def _connect_all(self) -> None:
        """Starts afresh from the seeds, all of which must answer and agree."""
        self.close()
        self._has_connected = False
        self.live = {}
        self._refusal = None
        infos = await asyncio.gather(*(server.info() for server in self.seeds.values()))
        self.info = infos[0]
        for seed, info in zip(self.seeds, infos, strict=True):
            # One seed's replicas may differ in this, since it follows each GPU's free memory.
            if info.max_model_len != self.info.max_model_len:
                self._refuse(seed, self.info.difference(info) or "max_model_len")
        errors_by_seed = await asyncio.gather(*map(self._discover, self.seeds, infos))
        errors = [error for errors in errors_by_seed for error in errors]
        if self._refusal:
            raise self._refusal
        if errors and not self.live:
            raise errors[0]
        self._has_connected = True
        for error in errors:
            log.warning("a replica is left out until it answers: %s", error)
        for seed in self.seeds:
            self._watch(seed)

    async def _discover(self, seed: str, info: ServerInfo) -> list[RequestError]:
        """Admits those of a seed's replicas that answer. Returns the errors of the others."""
        if not info.replicas:
            self._names[seed] = [seed]
            self._admit(seed, self.seeds[seed], info)
            return []
        prefix = f"{seed} " if len(self.seeds) > 1 else ""
        listed = {f"{prefix}replica {n}": address for n, address in enumerate(info.replicas)}
        self._names[seed] = list(listed)
        errors = await asyncio.gather(
            *(
                self._probe(name, _full_address(address, seed), seed)
                for name, address in listed.items()
                if address and name not in self.live  # One that is down is listed as "".
            )
        )
        return [error for error in errors if error]

    async def _probe(self, name: str, address: str, seed: str) -> RequestError | None:
        try:
            server = self._connect(address, seed)
            self._admit(name, server, await server.info())
        except CleartextError as error:
            self._leave_out(error)
        except RequestError as error:
            return error
        return None

    def _admit(self, name: str, server: S, info: ServerInfo) -> None:
        """Makes a replica live, unless it could answer differently from the others."""
        field = self.info.difference(info)
        if not field:
            self.live[name] = server
            if self._has_connected:
                self._refusal = None
        elif self._has_connected:
            cause = f"the server at {server.address} came back with another {field}"
            self._leave_out(RequestError("UNAVAILABLE", cause))
        else:
            self._refuse(server.address, field)
        self._notify()

    def _leave_out(self, error: RequestError) -> None:
        """The error is raised on first connecting, and later if no other replica is live."""
        if self._has_connected and self.live and not self._refusal:
            log.warning("a replica is left out: %s", error)
        self._refusal = error
        self._notify()

    def _refuse(self, address: str, field: str) -> None:
        first = next(iter(self.seeds))
        self._refusal = RequestError("UNAVAILABLE", f"{address} and {first} differ in {field}")

    def _watch(self, seed: str) -> None:
        """Polls a seed in the background until all its replicas are live."""

        async def poll() -> None:
            while not all(name in self.live for name in self._names[seed]):
                await asyncio.sleep(_POLL_SECONDS)  # First, since a dying server may still answer.
                with suppress(RequestError):
                    await self._discover(seed, await self.seeds[seed].info())

        watcher = self._watchers.get(seed)
        if self._allow_rejoin and (watcher is None or watcher.done()):
            self._watchers[seed] = asyncio.create_task(poll())

    def _notify(self) -> None:
        self._changed.set()
        for on_change in self._subscribers:
            on_change()


def _full_address(listed: str, seed: str) -> str:
    """Gives a listed address the seed's TLS scheme, and the seed's host if it has none."""
    if listed.startswith(":"):
        host, _, port = seed.rpartition(":")
        return (host if port.isdecimal() else seed) + listed
    return TLS_SCHEME + listed if seed.startswith(TLS_SCHEME) else listed
