"""Joins a Ray cluster, or starts a private one, and creates the replicas' actors."""

import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from telecine_server.errors import CannotStart
from telecine_server.replicas.actor import ReplicaActor

log = logging.getLogger(__name__)

_MIN_OBJECT_STORE_BYTES = 80 * 2**20  # Nothing but addresses passes through it.


@contextmanager
def ray_actors(address: str | None, replicas: int, gpus_each: int) -> Iterator[list[Any]]:
    """Yields a handle to each ReplicaActor. With no address, Ray runs on this host alone."""
    if not find_spec("ray"):
        raise CannotStart("replicas need Ray: install telecine's ray extra")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    with ExitStack() as stack:
        try:
            if address:
                _join(address)
            else:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-"))
                _start_private(replicas, folder)
        except Exception as error:  # Ray also raises plain Exceptions.
            what = f"join the Ray cluster at {address}" if address else "start Ray"
            raise CannotStart(f"cannot {what}: {error}") from error
        import ray

        stack.callback(ray.shutdown)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        actor_class: Any = ray.remote(
            num_cpus=1,
            num_gpus=_gpus_per_actor(nodes, replicas, gpus_each),
            max_restarts=-1,
            max_concurrency=2,
            scheduling_strategy="SPREAD",
        )(ReplicaActor)
        yield [actor_class.remote() for _ in range(replicas)]


def _join(address: str) -> None:
    import ray

    ray.init(address, logging_level=logging.ERROR)


def _start_private(replicas: int, folder: str) -> None:
    # Anyone who can reach Ray can run code, so it needs a token even on loopback.
    # Ray reads these variables when it is imported.
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Despite its name, 0 keeps Linux on loopback too.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    import ray

    leave_out_api_server()
    ray.init(
        "local",
        num_cpus=replicas,
        object_store_memory=_MIN_OBJECT_STORE_BYTES,
        include_dashboard=False,
        logging_level=logging.ERROR,
        _temp_dir=folder,
    )


def leave_out_api_server() -> None:
    """Stops Ray from starting its API server, which always queries cloud metadata services."""
    from ray._private.node import Node

    Node.start_api_server = lambda *arguments, **options: None


def _gpus_per_actor(nodes: list[dict[str, float]], replicas: int, gpus_each: int) -> int:
    """Returns the GPUs to request for each replica, or raises if the cluster is too small."""
    if not any(node.get("GPU") for node in nodes):
        log.warning("Ray has no GPU, so the replicas run on CPUs")
        gpus_each = 0
    room = 0
    for node in nodes:
        room_by_gpus = node.get("GPU", 0) // gpus_each if gpus_each else replicas
        room += int(min(node.get("CPU", 0), room_by_gpus))
    if room < replicas:
        raise CannotStart(
            f"Ray has room for {room} of the {replicas} replicas: "
            f"each takes one CPU and {gpus_each} of one host's GPUs"
        )
    return gpus_each
