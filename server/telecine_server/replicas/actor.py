"""The Ray actor that holds one replica's GPUs, and runs its server as a child process."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

from pydantic import BaseModel, Field

from telecine_server.config import ServerConfig


class Placement(NamedTuple):
    """Where Ray has put an actor."""

    host: str
    node: str
    gpus: tuple[str, ...]


class LaunchSpec(BaseModel):
    """What a replica's process reads from its standard input."""

    config: ServerConfig
    token: str | None = Field(repr=False)
    working_directory: str
    index_on_host: int  # From 0, among the replicas on this host.
    gpus_on_host: list[str | None]  # The first GPU of each of those replicas.


class LaunchResult(BaseModel):
    """What a replica's process reports once it is ready, or has failed to start."""

    error: str | None = None
    grpc_port: int = 0
    metrics_port: int = 0
    info: str = ""  # A GetServerInfoResponse, as JSON.


class ReplicaActor:
    """Runs one server as a child process, since it needs its own main thread and signals."""

    def __init__(self) -> None:
        self._server: subprocess.Popen[bytes] | None = None

    def placement(self) -> Placement:
        import ray

        context = ray.get_runtime_context()
        gpus = tuple(context.get_accelerator_ids().get("GPU", ()))
        return Placement(ray.util.get_node_ip_address(), context.get_node_id(), gpus)

    def start(self, spec: LaunchSpec) -> LaunchResult:
        """Starts the server. Returns once it is ready, or has failed."""
        self._terminate(signal.SIGKILL)
        read_fd, write_fd = os.pipe()
        command = [sys.executable, "-P", "-m", "telecine_server.replicas.replica", str(write_fd)]
        # Its standard input stays open, so that it notices if this process dies.
        self._server = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=2, pass_fds=[write_fd], process_group=0
        )
        os.close(write_fd)
        with open(read_fd, "rb") as results:  # noqa: PTH123
            assert self._server.stdin
            with suppress(BrokenPipeError):
                self._server.stdin.write(spec.model_dump_json().encode() + b"\n")
                self._server.stdin.flush()
            if line := results.readline():
                return LaunchResult.model_validate_json(line)
        return LaunchResult(error=f"it ended with status {self.wait()}; the log above says why")

    def wait(self) -> int | None:
        return self._server.wait() if self._server else None

    def stop(self) -> None:
        self._terminate(signal.SIGTERM)

    def _terminate(self, signal_number: signal.Signals) -> None:
        if self._server:
            self._server.send_signal(signal_number)
            self._server.wait()
