"""The two ports: gRPC, with health and reflection, and Prometheus over HTTP."""

import ipaddress
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import start_http_server

from telecine_proto import pb, rpc
from telecine_server.errors import CannotStart

log = logging.getLogger(__name__)

_SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name
_DRAIN_SECONDS = 10


class GrpcListener:
    """Takes its port at once, so that a clash shows before the model is loaded."""

    def __init__(self, address: str) -> None:
        host, _ = _split("--listen", address)
        # With SO_REUSEPORT, a second server would silently take some of the first one's calls.
        self._server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
        self._health = health.aio.HealthServicer()
        try:
            self.address = f"{host}:{self._server.add_insecure_port(address)}"
        except RuntimeError as error:
            raise CannotStart(f"cannot listen on {address}: in use, or not this host's") from error

    async def start(self, service: rpc.InferenceServiceServicer) -> None:
        rpc.add_InferenceServiceServicer_to_server(service, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = _SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME
        reflection.enable_server_reflection(names, self._server)
        await self._health.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(_DRAIN_SECONDS)


@contextmanager
def serve_metrics(address: str) -> Iterator[str]:
    """Yields the address that was bound."""
    host, port = _split("--metrics", address)
    try:
        server, _ = start_http_server(port, host.strip("[]"))
    except OSError as error:
        raise CannotStart(f"cannot serve metrics on {address}: {error.strerror}") from error
    try:
        yield f"{host}:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


def _split(option: str, address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise CannotStart(f"{option} takes HOST:PORT, not {address!r}")
    if not _is_loopback(host):
        log.warning("%s %s is open to other hosts, with no authentication", option, address)
    return host, int(port)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
