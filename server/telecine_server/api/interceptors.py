"""Who may call: whoever has the token or, on a server with none, its own user and root."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing
from functools import lru_cache
from inspect import isasyncgenfunction
from typing import Any
from urllib.parse import unquote

import grpc

from telecine_server.api.auth import TOKEN_VARIABLE, AuthConfig
from telecine_server.api.socket_owner import Endpoint, socket_owner
from telecine_server.api.status import Context, call
from telecine_server.errors import Unauthenticated

_HEALTH = "/grpc.health.v1.Health/"
_CALL_KINDS = "unary_unary", "unary_stream", "stream_unary", "stream_stream"

Continuation = Callable[[Any], Awaitable[Any]]


class TokenInterceptor(grpc.aio.ServerInterceptor):
    """Checks the token of every call except health checks, even of reflection and unknown calls."""

    def __init__(self, auth: AuthConfig) -> None:
        self._auth = auth

    async def intercept_service(self, continuation: Continuation, handler_call_details: Any) -> Any:
        headers: Iterable[tuple[str, str]] = handler_call_details.invocation_metadata or ()
        offered = dict(headers).get("authorization", "")
        if handler_call_details.method.startswith(_HEALTH) or self._auth.accepts(offered):
            return await continuation(handler_call_details)

        async def refuse(requests: object, context: Context) -> None:
            cause = "the token is wrong" if offered else "the server needs a token"
            await _refuse(context, f"{cause}: set {TOKEN_VARIABLE}")

        return grpc.stream_stream_rpc_method_handler(refuse)


class SameUserInterceptor(grpc.aio.ServerInterceptor):
    """Refuses every call of the host's other users, except health checks.

    Each call is checked afresh, because a client's port passes to others once it is closed.
    """

    def __init__(self) -> None:
        self._users = {0, os.geteuid()}
        self._listening: set[Endpoint] = set()
        self._guarded = lru_cache(64)(self._guard)

    def listen_at(self, host: str, port: int) -> None:
        """Names the server's end of its connections. Until then, every call is refused."""
        hosts = ["127.0.0.1", "::1"] if host == "localhost" else [host.strip("[]")]
        self._listening = {Endpoint.of(each, port) for each in hosts}

    async def intercept_service(self, continuation: Continuation, handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or handler_call_details.method.startswith(_HEALTH):
            return handler
        return self._guarded(handler)

    def _guard(self, handler: Any) -> Any:
        """Puts the check before a handler, since only a handler is told the caller's address."""
        kind = next(kind for kind in _CALL_KINDS if getattr(handler, kind))
        behavior = getattr(handler, kind)

        async def respond(request: object, context: Context) -> Any:
            await self._check(context)
            return await behavior(request, context)

        async def stream(request: object, context: Context) -> AsyncIterator[Any]:
            await self._check(context)
            async with aclosing(behavior(request, context)) as responses:
                async for response in responses:
                    yield response

        return handler._replace(**{kind: stream if isasyncgenfunction(behavior) else respond})

    async def _check(self, context: Context) -> None:
        client = _peer_endpoint(context.peer())
        try:
            allowed = any(socket_owner(client, each) in self._users for each in self._listening)
        except OSError:  # Asking takes a descriptor, and the server may have none left.
            async with call("refused", context):
                raise
        if not allowed:
            await _refuse(
                context,
                "the server has no token, so it serves only the user who started it: "
                f"to share it, set {TOKEN_VARIABLE} for the server and its clients",
            )


@lru_cache(1024)
def _peer_endpoint(peer: str) -> Endpoint:
    """gRPC names a peer as in "ipv4:127.0.0.1:40000" or "ipv6:%5B::1%5D:40000"."""
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    return Endpoint.of(host.strip("[]"), int(port))


async def _refuse(context: Context, cause: str) -> None:
    async with call("refused", context):
        raise Unauthenticated(cause)
