"""The server's lifetime: it binds its ports, loads, serves, and stops cleanly."""

import asyncio
import gc
import logging
import multiprocessing
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from telecine_server.api.auth import AuthConfig
from telecine_server.api.listeners import Address, GrpcListener, serve_metrics
from telecine_server.config import ServerConfig
from telecine_server.errors import Unavailable
from telecine_server.logs import log_to_stderr, quiet_libraries

if TYPE_CHECKING:
    from telecine_server.core import ServerInfo

log = logging.getLogger(__name__)

_ENGINE_LOST_DRAIN_SECONDS = 1  # Long enough to tell open calls that the engine has stopped.


class Ready(NamedTuple):
    """The addresses of a started server. Its text is the line that `telecine serve` prints."""

    grpc: Address
    metrics: Address

    def __str__(self) -> str:
        grpc_scheme = "tls://" if self.grpc.has_tls else ""
        metrics_scheme = "https://" if self.metrics.has_tls else "http://"
        return (
            f"ready: grpc {grpc_scheme}{self.grpc} metrics {metrics_scheme}{self.metrics}/metrics"
        )


Announce = Callable[[Ready, "ServerInfo"], None]


def _print_ready(ready: Ready, info: "ServerInfo") -> None:
    print(ready, flush=True)


def serve(config: ServerConfig, announce: Announce = _print_ready) -> None:
    """Serves until SIGINT or SIGTERM."""
    prepare_process()
    asyncio.run(_serve(config, announce))


def prepare_process() -> None:
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
    # Idle OpenMP threads would spin on the cores that the decoders and the engine need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    quiet_libraries()
    log_to_stderr()
    for stop in signal.SIGINT, signal.SIGTERM:
        signal.signal(stop, _abandon_loading)


def stop_signal() -> asyncio.Event:
    """Returns an event that SIGINT or SIGTERM sets."""
    stopping = asyncio.Event()
    for stop in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(stop, stopping.set)
    return stopping


def _abandon_loading(number: int, frame: object) -> None:
    """Exits at once, since loading blocks the event loop and vLLM may swallow an exception."""
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(128 + number)


async def _serve(config: ServerConfig, announce: Announce) -> None:
    auth = AuthConfig.load(config)
    listener = GrpcListener(config, auth)
    with serve_metrics(config.metrics, auth) as metrics_address:
        log.info("loading %s", config.model)
        # These import torch, which is slow and reads the environment that was just prepared.
        from telecine_server.api.grpc import InferenceService
        from telecine_server.assembly import assemble

        async with assemble(config) as components:
            gc.freeze()  # A full collection of what is now loaded would hold up every request.
            engine, stopping = components.engine, stop_signal()
            await listener.start(InferenceService(components))
            announce(Ready(listener.address, metrics_address), components.info)
            while engine.alive and not stopping.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(stopping.wait(), 0.2)
            drain = config.drain_seconds if stopping.is_set() else _ENGINE_LOST_DRAIN_SECONDS
            await listener.stop(drain)
            if not stopping.is_set():
                raise Unavailable(f"the {engine.name} engine has stopped; the log above says why")
