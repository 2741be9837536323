"""The server's life: take the ports, load, serve, and stop cleanly."""

import asyncio
import gc
import logging
import multiprocessing
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from telecine_proto import pb
from telecine_server.api.auth import Access
from telecine_server.api.listeners import Address, GrpcListener, serve_metrics
from telecine_server.config import Settings
from telecine_server.errors import Unavailable
from telecine_server.logs import log_to_stderr, quiet_libraries

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 1  # For calls to be told that the engine has stopped.


class Ready(NamedTuple):
    grpc: Address
    metrics: Address
    info: pb.GetServerInfoResponse

    def __str__(self) -> str:
        page = f"{'https' if self.metrics.has_tls else 'http'}://{self.metrics}/metrics"
        return f"ready: grpc {'tls://' * self.grpc.has_tls}{self.grpc} metrics {page}"


_print_now = partial(print, flush=True)


def serve(settings: Settings, announce: Callable[[Ready], None] = _print_now) -> None:
    """Serve until SIGINT or SIGTERM."""
    prepare_process()
    asyncio.run(_serve(settings, announce))


def prepare_process() -> None:
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
    # Idle OpenMP threads would spin on the cores that the decoders and the engine need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    quiet_libraries()
    log_to_stderr()
    for stop in signal.SIGINT, signal.SIGTERM:
        signal.signal(stop, _abandon_loading)


def stop_signal() -> asyncio.Event:
    stopping = asyncio.Event()
    for stop in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(stop, stopping.set)
    return stopping


def _abandon_loading(number: int, frame: object) -> None:
    """Loading blocks the event loop, and vLLM can swallow an exception raised from here."""
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(128 + number)


async def _serve(settings: Settings, announce: Callable[[Ready], None]) -> None:
    access = Access.of(settings)
    listener = GrpcListener(settings.listen, access)
    with serve_metrics(settings.metrics, access) as page:
        log.info("loading %s", settings.model)
        from telecine_server.assembly import assemble  # Slow, and reads the environment.

        async with assemble(settings) as (service, engine):
            gc.freeze()  # A full collection of what is now loaded would hold up every query.
            stopping = stop_signal()
            await listener.start(service)
            announce(Ready(listener.address, page, service.info))
            while engine.alive and not stopping.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(stopping.wait(), 0.2)
            await listener.stop(
                settings.drain_seconds if stopping.is_set() else _LAST_WORDS_SECONDS
            )
            if not stopping.is_set():
                raise Unavailable(f"the {engine.name} engine has stopped; the log above says why")
