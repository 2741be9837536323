"""The Ray actor that holds one replica's GPUs, and runs its server as a child process."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

from telecine_server.replicas.messages import Launch, Outcome


class Place(NamedTuple):
    host: str
    node: str
    gpus: tuple[str, ...]


class ReplicaActor:
    """A server needs a main thread and signals of its own, which an actor does not have."""

    def __init__(self) -> None:
        self._server: subprocess.Popen[bytes] | None = None

    def place(self) -> Place:
        import ray

        context = ray.get_runtime_context()
        gpus = tuple(context.get_accelerator_ids().get("GPU", ()))
        return Place(ray.util.get_node_ip_address(), context.get_node_id(), gpus)

    def start(self, launch: Launch) -> Outcome:
        """Returns once the server is ready, or has failed."""
        self._end(signal.SIGKILL)
        reading, writing = os.pipe()
        command = [sys.executable, "-P", "-m", "telecine_server.replicas.replica", str(writing)]
        # Its standard input stays open, so that it notices if this process dies.
        self._server = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=2, pass_fds=[writing], process_group=0
        )
        os.close(writing)
        with open(reading, "rb") as outcomes:  # noqa: PTH123
            assert self._server.stdin
            with suppress(BrokenPipeError):
                self._server.stdin.write(launch.model_dump_json().encode() + b"\n")
                self._server.stdin.flush()
            if line := outcomes.readline():
                return Outcome.model_validate_json(line)
        return Outcome(error=f"it ended with status {self.wait()}; the log above says why")

    def wait(self) -> int | None:
        return self._server.wait() if self._server else None

    def stop(self) -> None:
        self._end(signal.SIGTERM)

    def _end(self, how: signal.Signals) -> None:
        if self._server:
            self._server.send_signal(how)
            self._server.wait()
