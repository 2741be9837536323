"""Connects to a model wherever it is served, and runs questions on it."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from telecine._transport.channel import Credentials
from telecine._transport.connection import ConnectionPool, ServerConnection
from telecine._transport.replicas import ReplicaSet
from telecine._transport.router import Router
from telecine.errors import RequestError, TelecineError
from telecine.evals import runner
from telecine.evals.backends.breaker import current_group
from telecine.evals.backends.model import Model
from telecine.evals.group import Group, Item
from telecine.evals.options import Target, is_url
from telecine.evals.store import RunFolder, open_run
from telecine.types import Message, Query, ServerInfo

if TYPE_CHECKING:
    from telecine.evals.backends.endpoint import Endpoint


@dataclass(frozen=True)
class Connection:
    """An evaluation's connection to one model, on telecine servers or on endpoints."""

    target: Target
    router: Router[Model]
    info: ServerInfo
    exit_stack: AsyncExitStack  # For other resources that should close with the connection.
    endpoints: Sequence["Endpoint"] = ()

    @property
    def is_endpoint(self) -> bool:
        return is_url(self.target.addresses[0])

    @property
    def settings(self) -> dict[str, Any]:
        """The facts about the model that decide its answers. A run resumes only if they match."""
        return {
            "model_digest": self.info.model_digest,
            "dtype": self.info.dtype,
            "vision_dtype": self.info.vision_dtype,
            "server_options": self.info.options,
        }

    async def _rejects(self, thinking: bool) -> bool:
        """Whether a telecine server would refuse every question with thinking on, or off."""
        model = next(iter(self.router.replicas.live.values()), None)
        if not isinstance(model, ServerConnection):
            return False
        return await _is_invalid(model, thinking) and not await _is_invalid(model, None)

    async def check_thinking(self, thinking: bool) -> None:
        """Raises if the model cannot answer with thinking on, or off."""
        if await self._rejects(thinking):
            raise TelecineError(
                f"{self.info.model} has no thinking mode: leave out --thinking"
                if thinking
                else f"{self.info.model} always thinks first: run it with --thinking"
            )

    async def check_plain_answers(self, option: str) -> None:
        """Raises if a judge or a captioner, which is asked with thinking off, always thinks."""
        if await self._rejects(thinking=False):
            raise TelecineError(
                f"{self.info.model} always thinks first: name another model with {option}"
            )

    async def check_judge(self, max_tokens: int) -> None:
        """Raises if a judge could give no verdict, before there are answers for it to judge."""
        await self.check_plain_answers("--judge")
        for endpoint in self.endpoints:
            await endpoint.check(max_tokens)

    def open_run(
        self, path: Path, settings: dict[str, Any], **context: Any
    ) -> AbstractContextManager[RunFolder]:
        return open_run(path, settings | self.settings, {"server": asdict(self.info), **context})

    async def run(self, groups: Sequence[Group], folder: RunFolder, label: str) -> None:
        for endpoint in self.endpoints:
            endpoint.begin(folder)
        if self.endpoints:
            groups = [_marked(group) for group in groups]
        await runner.run(self.router, groups, folder, self.target.at_once, label)


async def _is_invalid(server: ServerConnection, thinking: bool | None) -> bool:
    try:
        _, rest = await server.start_stream(
            Query([Message("Hello")], max_tokens=1, thinking=thinking)
        )
        async for _ in rest:
            pass
    except RequestError as error:  # The run itself deals with any other failure.
        return error.code == "INVALID_ARGUMENT"
    return False


def _marked(group: Group) -> Group:
    """Returns the group with items that tell an endpoint's circuit breaker whose they are."""

    async def make_query(item: Item, model: Model) -> Query:
        current_group.set(group.id)
        return await item.make_query(model)

    items = [replace(item, make_query=partial(make_query, item)) for item in group.items]
    return replace(group, items=items)


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Connection]:
    """Connects to all the target's addresses, and checks that they serve the same model."""
    url_options = target.model, target.key_env, target.requests_per_minute, target.extra_body
    if any(url_options) and not all(map(is_url, target.addresses)):
        raise TelecineError(
            "a model's name, key, rate limit and extra body are for OpenAI-compatible URLs, "
            f"such as http://HOST:PORT/v1, and {target.addresses[0]} is not one"
        )
    async with AsyncExitStack() as stack:
        pool = await stack.enter_async_context(aclosing(ConnectionPool(Credentials())))
        endpoints: dict[str, Endpoint] = {}
        for url in filter(is_url, dict.fromkeys(target.addresses)):
            from telecine.evals.backends.endpoint import open_endpoint

            endpoints[url] = await stack.enter_async_context(open_endpoint(url, target))
        # An endpoint is given up only after its own retries, and is not waited for again.
        replicas = ReplicaSet[Model](
            target.addresses,
            lambda address, seed: endpoints.get(address) or pool.connect(address, seed),
            reconnect_seconds=0 if endpoints else target.reconnect_seconds,
            allow_rejoin=not endpoints,
        )
        stack.callback(replicas.close)
        await replicas.ready()
        router = Router(replicas, None if endpoints else pool.hasher)
        yield Connection(target, router, replicas.info, stack, list(endpoints.values()))
