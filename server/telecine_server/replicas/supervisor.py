"""`telecine serve --replicas`: starts the replicas, lists them, and starts dead ones again."""

import asyncio
import logging
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from google.protobuf.json_format import Parse

from telecine_proto import pb
from telecine_server import app, metrics
from telecine_server.api.auth import Access
from telecine_server.api.listeners import Address, GrpcListener, metrics_address, serve_metrics
from telecine_server.config import Settings
from telecine_server.errors import CannotStart
from telecine_server.replicas.actor import Place
from telecine_server.replicas.cluster import on_ray
from telecine_server.replicas.discovery import DiscoveryService, Listing
from telecine_server.replicas.messages import Launch, Outcome

log = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 60
_PLACING_NOTICE_SECONDS = 30
_CLOSING_SECONDS = 30  # After draining, for an engine to shut down.


@dataclass(frozen=True)
class Fleet:
    replicas: int
    ray_address: str | None
    first_port: int | None


def serve(settings: Settings, fleet: Fleet) -> None:
    app.prepare_process()
    asyncio.run(_serve(settings, fleet))


async def _serve(settings: Settings, fleet: Fleet) -> None:
    access = Access.of(settings)
    listener, directory = GrpcListener(settings.listen, access), DiscoveryService(fleet.replicas)
    out, gpus = sys.stdout, 1
    for way in "tensor", "pipeline":
        gpus *= settings.vllm_options.get(f"{way}_parallel_size", 1)
    with (
        serve_metrics(settings.metrics, access, directory.targets) as page,
        redirect_stdout(sys.stderr),  # Ray prints its notices there.
        on_ray(fleet.ray_address, fleet.replicas, gpus) as keepers,
    ):
        supervisor = Supervisor(settings, fleet, access, directory, listener.address, page)
        stopping = asyncio.create_task(app.stop_signal().wait())
        starting = asyncio.create_task(supervisor.start(keepers))
        try:
            await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
            if starting.done():
                starting.result()
                await listener.start(directory)
                print(app.Ready(listener.address, page, directory.info), file=out, flush=True)
                await stopping
                await listener.stop(0)
        finally:
            starting.cancel()
            await supervisor.stop()


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        fleet: Fleet,
        access: Access,
        directory: DiscoveryService,
        listen: Address,
        page: Address,
    ) -> None:
        import ray

        self._settings, self._fleet, self._access = settings, fleet, access
        self._directory, self._listen, self._page = directory, listen, page
        self._own_host: str = ray.util.get_node_ip_address()
        self._ray_error = ray.exceptions.RayError
        self._keepers: list[Any] = []
        self._places: list[Place] = []
        self._keeping: list[asyncio.Task[None]] = []

    async def start(self, keepers: list[Any]) -> None:
        """Returns once every replica is ready."""
        placing = asyncio.gather(*map(self._place, keepers))
        while not (await asyncio.wait([placing], timeout=_PLACING_NOTICE_SECONDS))[0]:
            log.warning("waiting for Ray to place the replicas: other work may hold its GPUs")
        # Numbered by place, so that after a restart each finds its videos in its host's cache.
        for place, keeper in sorted(
            zip(placing.result(), keepers, strict=True), key=lambda p: p[0]
        ):
            self._places.append(place)
            self._keepers.append(keeper)
        numbers = range(len(keepers))
        try:
            async with asyncio.TaskGroup() as launches:
                for number in numbers:
                    launches.create_task(self._launch(number))
        except* CannotStart as failures:
            raise failures.exceptions[0] from None
        self._keeping = [asyncio.create_task(self._keep(number)) for number in numbers]

    async def stop(self) -> None:
        for task in self._keeping:
            task.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_seconds + _CLOSING_SECONDS):
                stops = (keeper.stop.remote() for keeper in self._keepers)
                await asyncio.gather(*stops, return_exceptions=True)

    async def _place(self, keeper: Any) -> Place:
        try:
            place: Place = await keeper.place.options(max_task_retries=-1).remote()
        except self._ray_error as error:
            cause = str(error).strip().splitlines()[-1]
            raise CannotStart(f"Ray cannot run telecine on one of its hosts: {cause}") from error
        return place

    async def _launch(self, number: int) -> None:
        place = self._places[number]
        neighbours = [n for n, other in enumerate(self._places) if other.node == place.node]
        is_local, hosts = place.host == self._own_host, (self._listen.host, self._page.host)
        if not is_local:
            hosts = (f"[{place.host}]" if ":" in place.host else place.host,) * 2
            self._access.check_listening(f"replica {number} on", place.host)
        port = (first := self._fleet.first_port) and first + 2 * number
        settings = replace(
            self._settings,
            listen=f"{hosts[0]}:{port or 0}",
            metrics=f"{hosts[1]}:{port + 1 if port else 0}",
            token_file=None,
            replicas_on_host=len(neighbours),
        )
        launch = Launch(
            settings=settings,
            token=self._access.token,
            folder=str(Path.cwd()),
            place_on_host=neighbours.index(number),
            gpus_on_host=[next(iter(self._places[n].gpus), None) for n in neighbours],
        )
        try:
            outcome: Outcome = await self._keepers[number].start.remote(launch)
        except self._ray_error:
            outcome = Outcome(error="Ray lost it")
        if outcome.error:
            raise CannotStart(f"replica {number} on {place.host} cannot start: {outcome.error}")
        self._directory.describe(Parse(outcome.info, pb.GetServerInfoResponse()))
        grpc = self._listen._replace(host=hosts[0], port=outcome.grpc_port)
        page = metrics_address(hosts[1], outcome.metrics_port, self._access)
        self._list(number, Listing(grpc, page, is_local))
        device = f"GPU {','.join(place.gpus)}" if place.gpus else "the CPU"
        log.info("replica %d is ready at %s, on %s", number, grpc, device)

    async def _keep(self, number: int) -> None:
        """Ray restarts a dead keeper, on another host if its own has gone."""
        keeper = self._keepers[number]
        while True:
            with suppress(self._ray_error):
                await keeper.wait.remote()
            log.warning("replica %d has died, and is started again", number)
            self._list(number, None)
            metrics.REPLICA_RESTARTS.inc()
            pause = 1
            while not self._directory.listings[number]:
                try:
                    self._places[number] = await self._place(keeper)
                    await self._launch(number)
                except CannotStart as error:
                    log.warning("%s. It is tried again in %d s", error, pause)
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _list(self, number: int, listing: Listing | None) -> None:
        self._directory.listings[number] = listing
        metrics.REPLICAS_READY.set(sum(map(bool, self._directory.listings)))
