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
from telecine_server.api.auth import AuthConfig
from telecine_server.api.listeners import Address, GrpcListener, metrics_address, serve_metrics
from telecine_server.config import ServerConfig
from telecine_server.errors import CannotStart
from telecine_server.replicas.actor import LaunchResult, LaunchSpec, Placement
from telecine_server.replicas.cluster import ray_actors
from telecine_server.replicas.discovery import DiscoveryService, ReplicaAddresses

log = logging.getLogger(__name__)

_MAX_BACKOFF_SECONDS = 60
_PLACEMENT_WARNING_SECONDS = 30
_SHUTDOWN_SECONDS = 30  # After draining, for an engine to shut down.


@dataclass(frozen=True)
class ReplicaConfig:
    """The options of `telecine serve` that place the replicas."""

    replicas: int
    ray_address: str | None
    first_port: int | None


def serve(config: ServerConfig, replica_config: ReplicaConfig) -> None:
    app.prepare_process(config)
    asyncio.run(_serve(config, replica_config))


async def _serve(config: ServerConfig, replica_config: ReplicaConfig) -> None:
    auth = AuthConfig.load(config)
    listener = GrpcListener(config, auth)
    discovery = DiscoveryService(replica_config.replicas)
    stdout = sys.stdout
    gpus = 1
    for kind in "tensor", "pipeline":
        gpus *= config.vllm_options.get(f"{kind}_parallel_size", 1)
    with (
        serve_metrics(config.metrics, auth, discovery.targets) as metrics_page,
        redirect_stdout(sys.stderr),  # Ray prints its notices there.
        ray_actors(replica_config.ray_address, replica_config.replicas, gpus) as actors,
    ):
        supervisor = Supervisor(
            config, replica_config.first_port, auth, discovery, listener.address, metrics_page
        )
        stopping = asyncio.create_task(app.stop_signal().wait())
        starting = asyncio.create_task(supervisor.start(actors))
        try:
            await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
            if starting.done():
                starting.result()
                await listener.start(discovery)
                print(
                    app.Ready(listener.address, metrics_page),
                    file=stdout,
                    flush=True,
                )
                await stopping
                await listener.stop(0)
        finally:
            starting.cancel()
            await supervisor.stop()


class Supervisor:
    """Starts a server on each actor, keeps the list of ready ones, and restarts any that dies."""

    def __init__(
        self,
        config: ServerConfig,
        first_port: int | None,
        auth: AuthConfig,
        discovery: DiscoveryService,
        listen: Address,
        metrics_page: Address,
    ) -> None:
        import ray

        self._config = config
        self._first_port = first_port
        self._auth = auth
        self._discovery = discovery
        self._listen = listen
        self._metrics_page = metrics_page
        self._own_host: str = ray.util.get_node_ip_address()
        self._ray_error = ray.exceptions.RayError
        self._actors: list[Any] = []
        self._placements: list[Placement] = []
        self._monitors: list[asyncio.Task[None]] = []

    async def start(self, actors: list[Any]) -> None:
        """Returns once every replica is ready."""
        placing = asyncio.gather(*map(self._placement_of, actors))
        await asyncio.wait([placing], timeout=_PLACEMENT_WARNING_SECONDS)
        while not placing.done():
            log.warning("waiting for Ray to place the replicas: other work may hold its GPUs")
            await asyncio.wait([placing], timeout=_PLACEMENT_WARNING_SECONDS)
        # They are numbered by placement, so after a restart each finds its videos in its cache.
        placed = zip(placing.result(), actors, strict=True)
        for placement, actor in sorted(placed, key=lambda pair: pair[0]):
            self._placements.append(placement)
            self._actors.append(actor)
        numbers = range(len(actors))
        try:
            async with asyncio.TaskGroup() as launches:
                for number in numbers:
                    launches.create_task(self._launch(number))
        except* CannotStart as failures:
            raise failures.exceptions[0] from None
        self._monitors = [asyncio.create_task(self._monitor(number)) for number in numbers]

    async def stop(self) -> None:
        for task in self._monitors:
            task.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._config.drain_seconds + _SHUTDOWN_SECONDS):
                stops = (actor.stop.remote() for actor in self._actors)
                await asyncio.gather(*stops, return_exceptions=True)

    async def _placement_of(self, actor: Any) -> Placement:
        try:
            placement: Placement = await actor.placement.options(max_task_retries=-1).remote()
        except self._ray_error as error:
            cause = str(error).strip().splitlines()[-1]
            raise CannotStart(f"Ray cannot run telecine on one of its hosts: {cause}") from error
        return placement

    async def _launch(self, number: int) -> None:
        """Starts a replica's server, and lists it once it is ready."""
        placement = self._placements[number]
        is_local = placement.host == self._own_host
        if is_local:
            grpc_host, metrics_host = self._listen.host, self._metrics_page.host
        else:
            self._auth.check_listening(f"replica {number} on", placement.host)
            is_ipv6 = ":" in placement.host
            grpc_host = metrics_host = f"[{placement.host}]" if is_ipv6 else placement.host
        spec = self._launch_spec(number, grpc_host, metrics_host)
        try:
            result: LaunchResult = await self._actors[number].start.remote(spec)
        except self._ray_error:
            result = LaunchResult(error="Ray lost it")
        if result.error:
            raise CannotStart(f"replica {number} on {placement.host} cannot start: {result.error}")
        self._discovery.add_info(Parse(result.info, pb.GetServerInfoResponse()))
        grpc = self._listen._replace(host=grpc_host, port=result.grpc_port)
        metrics_page = metrics_address(metrics_host, result.metrics_port, self._auth)
        self._publish(number, ReplicaAddresses(grpc, metrics_page, is_local))
        device = f"GPU {','.join(placement.gpus)}" if placement.gpus else "the CPU"
        log.info("replica %d is ready at %s, on %s", number, grpc, device)

    def _launch_spec(self, number: int, grpc_host: str, metrics_host: str) -> LaunchSpec:
        node = self._placements[number].node
        on_host = [n for n, other in enumerate(self._placements) if other.node == node]
        grpc_port = metrics_port = 0
        if self._first_port:
            grpc_port = self._first_port + 2 * number
            metrics_port = grpc_port + 1
        config = replace(
            self._config,
            listen=f"{grpc_host}:{grpc_port}",
            metrics=f"{metrics_host}:{metrics_port}",
            token_file=None,
            scheduler=replace(self._config.scheduler, replicas_on_host=len(on_host)),
        )
        return LaunchSpec(
            config=config,
            token=self._auth.token,
            working_directory=str(Path.cwd()),
            index_on_host=on_host.index(number),
            gpus_on_host=[next(iter(self._placements[n].gpus), None) for n in on_host],
        )

    async def _monitor(self, number: int) -> None:
        """Restarts a replica's server whenever it exits.

        Ray itself restarts a dead actor, on another host if its own has gone.
        """
        actor = self._actors[number]
        while True:
            with suppress(self._ray_error):
                await actor.wait.remote()
            log.warning("replica %d has died, and is started again", number)
            self._publish(number, None)
            metrics.REPLICA_RESTARTS.inc()
            backoff = 1
            while not self._discovery.replicas[number]:
                try:
                    self._placements[number] = await self._placement_of(actor)
                    await self._launch(number)
                except CannotStart as error:
                    log.warning("%s. It is tried again in %d s", error, backoff)
                    await asyncio.sleep(backoff)
                    backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    def _publish(self, number: int, addresses: ReplicaAddresses | None) -> None:
        self._discovery.replicas[number] = addresses
        metrics.REPLICAS_READY.set(sum(map(bool, self._discovery.replicas)))
