"""The server's lifetime: it binds its ports, loads, serves, and stops cleanly."""

import asyncio
import gc
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from telecine_server.api.auth import AuthConfig
from telecine_server.api.listeners import Address, GrpcListener, serve_metrics
from telecine_server.config import ServerConfig
from telecine_server.errors import Unavailable
from telecine_server.logs import log_to_stderr, set_log_level
from telecine_server.storage.descriptors import raise_open_file_limit

if TYPE_CHECKING:
    from telecine_server.core import ServerInfo

log = logging.getLogger(__name__)

_ENGINE_LOST_DRAIN_SECONDS = 1  # Long enough to tell open calls that the engine has stopped.
_ENGINE_LOST_EXIT_SECONDS = 12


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
    prepare_process(config)
    asyncio.run(_serve(config, announce))


def prepare_process(config: ServerConfig) -> None:
    raise_open_file_limit()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
    # Idle OpenMP threads would spin on the cores that the decoders and the engine need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    set_log_level(config.log_level)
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
    _exit_now(128 + number)


def _limit_shutdown(cause: str) -> None:
    """Exits in a few seconds if the server has not by then. A hung thread cannot be joined."""

    def give_up() -> None:
        log.error("%s", cause)
        _exit_now(1)

    timer = threading.Timer(_ENGINE_LOST_EXIT_SECONDS, give_up)
    timer.daemon = True
    timer.start()


def _exit_now(status: int) -> NoReturn:
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(status)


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
            stopping = asyncio.create_task(stop_signal().wait())
            await listener.start(InferenceService(components))
            announce(Ready(listener.address, metrics_address), components.info)
            lost = asyncio.create_task(components.pipeline.watchdog.watch(config.engine_timeout))
            await asyncio.wait([stopping, lost], return_when=asyncio.FIRST_COMPLETED)
            if stopping.done():
                await listener.stop(config.drain_seconds)
                lost.cancel()
                return
            _limit_shutdown(lost.result())
            await listener.stop(_ENGINE_LOST_DRAIN_SECONDS)
            raise Unavailable(lost.result())
