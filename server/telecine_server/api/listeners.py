"""The two ports: gRPC, with health and reflection, and Prometheus over HTTP."""

import json
import re
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import MetricsHandler

from telecine_proto import pb, rpc
from telecine_server.api.auth import AuthConfig, is_loopback
from telecine_server.api.interceptors import SameUserInterceptor, TokenInterceptor
from telecine_server.config import ServerConfig
from telecine_server.errors import CannotStart

_SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name
_OPTIONS = [
    # With SO_REUSEPORT, a second server would silently take some of the first one's calls.
    ("grpc.so_reuseport", 0),
    # A host that vanishes closes no connection. Pings notice it, from either side.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 120_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
]


class Address(NamedTuple):
    host: str
    port: int
    has_tls: bool

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class GrpcListener:
    """The gRPC server. It binds its port at once, so that a clash shows before the model loads."""

    def __init__(self, config: ServerConfig, auth: AuthConfig) -> None:
        address = config.listen
        host, _ = _split("--listen", address, auth)
        interceptor = TokenInterceptor(auth) if auth.token else SameUserInterceptor()
        self._server = grpc.aio.server(
            interceptors=[interceptor],
            options=_OPTIONS,
            maximum_concurrent_rpcs=config.scheduler.max_open_calls,
        )
        self._health = health.aio.HealthServicer()
        try:
            if credentials := auth.grpc_credentials():
                port = self._server.add_secure_port(address, credentials)
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError as error:
            raise CannotStart(f"cannot listen on {address}: in use, or not this host's") from error
        if isinstance(interceptor, SameUserInterceptor):
            interceptor.listen_at(host, port)
        self.address = Address(host, port, bool(credentials))

    async def start(self, service: rpc.InferenceServiceServicer) -> None:
        rpc.add_InferenceServiceServicer_to_server(service, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = _SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME
        reflection.enable_server_reflection(names, self._server)
        await self._health.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def stop(self, drain_seconds: float) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(drain_seconds)


def metrics_address(host: str, port: int, auth: AuthConfig) -> Address:
    return Address(host, port, bool(auth.key) and not is_loopback(host))


@contextmanager
def serve_metrics(
    address: str, auth: AuthConfig, targets: Callable[[str], object] | None = None
) -> Iterator[Address]:
    """Serves /metrics until the block ends. Beyond loopback it has gRPC's token and TLS.

    `targets` gives the page at /targets, from the host name in the request.
    """
    host, port = _split("--metrics", address, auth)
    is_guarded = not is_loopback(host)
    tls = auth.tls_context() if is_guarded else None

    class Page(MetricsHandler):
        timeout = 30

        def do_GET(self) -> None:
            if is_guarded and not auth.accepts(self.headers.get("Authorization", "")):
                self.send_error(HTTPStatus.UNAUTHORIZED)
            elif targets and urlsplit(self.path).path == "/targets":
                asked = re.sub(r":\d+$", "", self.headers.get("Host", host))
                self.send_response(HTTPStatus.OK)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(targets(asked)).encode())
            else:
                super().do_GET()

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, request: Any, client_address: Any) -> None:
            """A scraper that hangs up, or fails its handshake, is no fault of the server's."""

    try:
        server = Server((host.strip("[]"), port), Page)
    except OSError as error:
        raise CannotStart(f"cannot serve metrics on {address}: {error.strerror}") from error
    if tls:  # Each handshake is left to its own thread, so that a silent peer holds up no other.
        server.socket = tls.wrap_socket(server.socket, True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
    try:
        yield metrics_address(host, server.server_port, auth)
    finally:
        server.shutdown()
        server.server_close()


def _split(option: str, address: str, auth: AuthConfig) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise CannotStart(f"{option} takes HOST:PORT, not {address!r}")
    auth.check_listening(option, host)
    return host, int(port)
